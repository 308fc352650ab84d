"""Muon, AdamW and SGD on one flat vector of weights.

Every quantity that changes is a tensor on the device, so that a step can be skipped, or replayed as a CUDA graph,
without the host looking at it.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pqnet.plans import Training

SQUARE_DECAY = 0.99
SMALLEST_MATRIX = 16
ALIGNMENT = 64  # values; GPU kernels want aligned addresses
NOT_MATRICES = ("heads.", "content_queries")  # each row is one class or position, not a mixing of features


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of each (n, rows, columns) matrix near 1, by Muon's five Newton-Schulz steps.

    The steps run on the small Gram matrix, and only their product touches the wide one.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    gram = matrices @ matrices.mT
    size = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-20
    gram, product = gram / size, None
    for remaining in reversed(range(5)):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        product = factor if product is None else factor @ product
        if remaining:
            gram = factor @ gram @ factor
    assert product is not None
    return (product * size.rsqrt()) @ matrices


def _views(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int]) -> list[Tensor]:
    return [flat.as_strided(t.shape, t.stride(), offset) for t, offset in zip(tensors, offsets, strict=False)]


def _gather(tensors: Sequence[Tensor], offsets: Sequence[int], device: torch.device) -> Tensor:
    """One vector that `tensors` are views of from now on."""
    flat = torch.zeros(offsets[-1], device=device)
    for tensor, view in zip(tensors, _views(flat, tensors, offsets), strict=True):
        tensor.data = view.copy_(tensor.detach())
    return flat


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *itertools.accumulate(math.ceil(t.numel() / ALIGNMENT) * ALIGNMENT for t in tensors)]


class Optimiser:
    def __init__(self, network: nn.Module, settings: Training, device: torch.device, scale_loss: bool = False) -> None:
        """`scale_loss` keeps small gradients within the range of float16."""
        self.settings, self.scale_loss = settings, scale_loss

        def matrix_shape(item: tuple[str, Tensor]) -> tuple[int, ...]:
            name, p = item
            shape = (len(p), p.numel() // len(p)) if p.ndim > 1 else (0,)
            mixing = min(shape) >= SMALLEST_MATRIX and not any(part in name for part in NOT_MATRICES)
            return shape if mixing and settings.optimiser == "muon" else ()

        named = sorted(network.named_parameters(), key=matrix_shape)
        self._names, self._parameters = [name for name, _ in named], [p for _, p in named]
        self._offsets = _offsets(self._parameters)
        self.weights = _gather(self._parameters, self._offsets, device)
        self.gradient, self.mean = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        for p, view in zip(self._parameters, _views(self.gradient, self._parameters, self._offsets), strict=True):
            p.grad = view
        running = [buffer for name, buffer in network.named_buffers() if "running_" in name]
        self._statistics = _gather(running, _offsets(running), device)
        self._statistics_before = self._statistics.clone()

        # Matrices of one shape lie together at the end, to be orthogonalised as a batch.
        self._groups: list[tuple[slice, int, tuple[int, ...]]] = []
        for shape, members in itertools.groupby(range(len(named)), lambda n: matrix_shape(named[n])):
            first, *others = members
            if shape:
                self._groups.append(
                    (slice(self._offsets[first], self._offsets[first + len(others) + 1]), len(others) + 1, shape)
                )
        self._plain = sum(not matrix_shape(item) for item in named)
        self.square = torch.zeros(self._offsets[self._plain], device=device)
        self.taken = torch.zeros((), device=device)
        self.loss_scale = torch.full((), 2.0**12 if scale_loss else 1.0, device=device)

    def begin(self) -> None:
        """Call before the forward pass."""
        self.gradient.zero_()
        self._statistics_before.copy_(self._statistics)

    @torch.no_grad()
    def step(self, loss: Tensor, rate: Tensor) -> Tensor:
        """Returns whether the step was taken. If anything in it is not finite, the network stays as it was."""
        settings, gradient = self.settings, self.gradient
        norm = torch.linalg.vector_norm(gradient) / self.loss_scale
        sound = (norm + loss + self._statistics.sum()).isfinite()
        taken = sound.float()
        clipped = (settings.gradient_clip / (norm + 1e-12)).clamp_max(1) if settings.gradient_clip else 1.0
        gradient.mul_(torch.where(sound, clipped / self.loss_scale, 0)).nan_to_num_(0, 0, 0)
        self._statistics.copy_(torch.where(sound, self._statistics, self._statistics_before))
        self.taken += taken
        rate = rate * taken
        if self.scale_loss:
            self.loss_scale.mul_(torch.where(sound, 2 ** (1 / 500), 0.5)).clamp_(1, 2**20)
        if settings.optimiser == "sgd":
            gradient.add_(self.weights, alpha=settings.weight_decay)
            self.mean.addcmul_(gradient.add_(self.mean, alpha=settings.momentum - 1), taken)
            self.weights.addcmul_(self.mean, -rate)
            return sound
        self.weights.mul_(1 - rate * settings.weight_decay)
        self.mean.lerp_(gradient, taken * (1 - settings.momentum))
        plain, count = slice(len(self.square)), self.taken.clamp_min(1)
        self.square.lerp_(gradient[plain].square(), taken * (1 - SQUARE_DECAY))
        spread = (self.square / (1 - SQUARE_DECAY**count)).sqrt_().add_(1e-8)
        factor = settings.adamw_lr_factor if settings.optimiser == "muon" else 1
        self.weights[plain].addcmul_(self.mean[plain] / spread, -rate / (1 - settings.momentum**count), value=factor)
        for span, members, shape in self._groups:
            ahead = gradient[span].lerp_(self.mean[span], settings.momentum)
            ahead, weights = (
                t.view(members, -1)[:, : math.prod(shape)].unflatten(1, shape) for t in (ahead, self.weights[span])
            )
            # This factor gives the update the size of AdamW's at the same learning rate.
            weights.addcmul_(orthogonalised(ahead), -rate, value=0.2 * math.sqrt(max(shape)))
        return sound

    def state(self) -> dict[str, Tensor]:
        """Live views, by parameter name: read them to save, and copy into them to resume."""
        means = _views(self.mean, self._parameters, self._offsets)
        squares = _views(self.square, self._parameters[: self._plain], self._offsets)
        return {
            **{f"mean.{name}": view for name, view in zip(self._names, means, strict=True)},
            **{f"square.{name}": view for name, view in zip(self._names, squares, strict=False)},
            "taken": self.taken,
        }


def learning_rate(settings: Training, progress: float) -> float:
    """`progress` runs from 0 to 1, by steps or by the clock."""
    decay = {
        "linear": min(1, (1 - progress) / 0.7),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "poly": (1 - progress) ** 0.9,
    }[settings.schedule]
    return float(settings.lr * decay * (min(1, 0.05 + progress / settings.warmup) if settings.warmup else 1))
