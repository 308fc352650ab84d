import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, small_plan
from torch.testing import assert_close

from pqnet.labels import IGNORED
from pqnet.networks import build_network
from pqnet.networks.blocks import Output
from pqnet.training.batches import Batch
from pqnet.training.losses import Reconstruction, Segmentation
from pqnet.training.optimiser import Optimiser, learning_rate, orthogonalised
from pqnet.training.stepper import Stepper

ALL = torch.ones(2, 2, dtype=torch.bool)
REGIONS = {"classes": {"whole": [1, 2], "core": [2]}, "region_order": [1, 2], "ignore": 9}


@pytest.fixture
def codes():
    torch.manual_seed(0)
    return torch.randint(3, (2, 4, 4, 6), dtype=torch.uint8)


def loss_of(plan, logits, codes, annotated=ALL, structure=None):
    return Segmentation(plan, not annotated.all())(Output([logits], structure), Batch(None, codes, annotated))[0]


def soft_dice(p, truth):
    return 1 - (2 * (p * truth).sum() + 1) / (p.sum() + truth.sum() + 1)


def test_the_loss_is_equation_12(codes):
    logits, mask = torch.randn(2, 3, 4, 4, 6), torch.rand(2, 1, 2, 2, 3)
    dice = sum(soft_dice(logits.softmax(1)[:, n], codes == n) for n in (1, 2)) / 2
    share = (codes > 0).float().reshape(2, 1, 2, 2, 2, 2, 3, 2).mean((3, 5, 7))
    structure = 1 - 2 * (mask * share).sum() / (mask**2 + share**2).sum()
    expected = F.cross_entropy(logits, codes.long()) + dice + 0.5 * structure
    assert_close(loss_of(small_plan(), logits, codes, structure=mask), expected)


def test_regions_have_a_sigmoid_each(codes):
    logits, truth = torch.randn(2, 2, 4, 4, 6), torch.stack([codes > 0, codes == 2], 1).float()
    dice = sum(soft_dice(logits.sigmoid()[:, n], truth[:, n]) for n in (0, 1)) / 2
    expected = F.binary_cross_entropy_with_logits(logits, truth) + dice
    assert_close(loss_of(small_plan(labels=REGIONS), logits, codes), expected)


@pytest.mark.parametrize("plan", [small_plan(labels__ignore=9), small_plan(labels=REGIONS)])
def test_ignored_voxels_do_not_count(plan, codes):
    logits = torch.randn(2, plan.labels.outputs, 4, 4, 6)
    expected = loss_of(plan, logits[:, :, :2], codes[:, :2])
    codes[:, 2:] = IGNORED
    assert_close(loss_of(plan, logits, codes), expected)
    assert loss_of(plan, logits, torch.full_like(codes, IGNORED)) == 0


def test_predicting_an_unannotated_class_on_background_is_free(codes):
    codes[1][codes[1] == 2] = 0
    right = F.one_hot(codes.long(), 3).movedim(-1, 1) * 30.0
    other = right.clone()
    other[1] = right[1, [2, 1, 0]]
    partial = torch.tensor([[True, True], [True, False]])
    assert loss_of(small_plan(), other, codes, partial) < 1e-4
    assert loss_of(small_plan(), other, codes) > 1
    logits = torch.randn(2, 2, 4, 4, 6, requires_grad=True)
    loss_of(small_plan(labels=REGIONS), logits, codes, partial).backward()
    assert logits.grad.flatten(2).any(2).tolist() == partial.tolist()


def test_reconstruction_has_a_consistency_term():
    restored = torch.tensor([1.0, -1.0]).view(2, 1, 1, 1)
    loss, _ = Reconstruction(small_plan())(Output([restored]), Batch(None, torch.zeros_like(restored), ALL))
    assert loss == 1 + 0.5 * 4


@pytest.mark.parametrize("shape", [(2, 16, 100), (1, 64, 24)])
def test_orthogonalisation_equals_newton_schulz(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x = matrices.double() / matrices.norm(dim=(1, 2), keepdim=True)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    assert_close(orthogonalised(matrices), x.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_optimisers_equal_torchs(name):
    settings = small_plan(training__optimiser=name, training__gradient_clip=None).training
    ours, theirs = torch.nn.Linear(5, 3), torch.nn.Linear(5, 3)
    theirs.load_state_dict(ours.state_dict())
    optimiser, options = Optimiser(ours, settings, CPU), {"lr": 0.01, "weight_decay": 0.05}
    if name == "sgd":
        reference = torch.optim.SGD(theirs.parameters(), momentum=0.9, **options)
    else:
        reference = torch.optim.AdamW(theirs.parameters(), betas=(0.9, 0.99), **options)
    for x in torch.randn(5, 4, 5):
        optimiser.begin()
        reference.zero_grad()
        (loss := ours(x).square().sum() + theirs(x).square().sum()).backward()
        optimiser.step(loss.detach(), torch.tensor(0.01))
        reference.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_beside_muon_only_vectors_learn_faster():
    def moves(factor):
        torch.manual_seed(0)
        layer = torch.nn.Linear(16, 16)
        before = [p.detach().clone() for p in layer.parameters()]
        settings = small_plan(training__adamw_lr_factor=factor, training__weight_decay=0).training
        optimiser = Optimiser(layer, settings, CPU)
        (loss := layer(torch.randn(4, 16)).square().sum()).backward()
        optimiser.step(loss.detach(), torch.tensor(0.01))
        return [p.detach() - start for p, start in zip(layer.parameters(), before, strict=True)]

    matrix, vector = moves(1)
    assert matrix.any() and vector.all()
    assert_close(moves(4), [matrix, 4 * vector])


@pytest.mark.parametrize("name", ["muon", "adamw", "sgd"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_step_with_a_non_finite_loss_changes_nothing(name, value):
    plan = small_plan(training__optimiser=name)
    stepper = Stepper(build_network(plan), Segmentation(plan), plan, CPU)
    batch = Batch(torch.randn(2, 1, *plan.patch), torch.ones(2, *plan.patch, dtype=torch.uint8), ALL)

    def state():
        return {key: t.clone() for key, t in (stepper.network.state_dict() | stepper.optimiser.state()).items()}

    stepper(batch, 0.01)
    before = state()
    stepper(batch._replace(image=batch.image * value), 0.01)
    assert_close(state(), before, atol=0, rtol=0)
    stepper(batch, 0.01)
    assert stepper.collect()[:2] == (3, 2)
    assert not torch.equal(state()["stem.conv.weight"], before["stem.conv.weight"])


@pytest.mark.parametrize("schedule", ["linear", "cosine", "poly"])
def test_the_rate_warms_up_and_ends_at_zero(schedule):
    settings = small_plan(training__schedule=schedule).training
    start, peak, end = (learning_rate(settings, progress) for progress in (0, 0.03, 1))
    assert end == pytest.approx(0) and 0 < start < peak / 10 and peak == pytest.approx(settings.lr, rel=0.03)
