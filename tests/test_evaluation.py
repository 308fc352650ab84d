import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import ORIENTATIONS, edit_json, rewrite, save
from medpy.metric import binary
from scipy import ndimage

import pqnet
from pqnet.evaluation.metrics import score_masks
from pqnet.evaluation.statistics import interval, paired_p
from pqnet.evaluation.summary import Summary
from pqnet.labels import Labels

SPACING = (0.7, 1.3, 3.0)
AFFINE = np.diag([*SPACING, 1])


def blob(seed, shape=(30, 24, 12)):
    return (ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2) > 0.02).astype(np.uint8)


@pytest.mark.parametrize("shape", [(30, 24, 12), (40, 30, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_medpys(seed, shape):
    truth, guess = blob(seed, shape), blob(seed + 10, shape)
    found = score_masks(truth, np.asfortranarray(guess), AFFINE, None)["1"]
    truth, guess = truth.squeeze(), guess.squeeze()
    spacing = SPACING[: truth.ndim]
    expected = (
        binary.dc(guess, truth),
        binary.jc(guess, truth),
        binary.hd95(guess, truth, spacing),
        binary.assd(guess, truth, spacing),
    )
    assert [found[key] for key in ("Dice", "IoU", "HD95", "ASSD")] == pytest.approx(expected)


def test_surface_dice_is_in_millimetres():
    truth, guess = np.zeros((2, 5, 5, 5), np.uint8)
    truth[:, :, 1] = guess[:, :, 2] = 1
    assert [score_masks(truth, guess, AFFINE, None, None, mm)["1"]["NSD"] for mm in (2.9, 3)] == [0, 1]


def test_missed_and_absent_organs():
    labels, truth = Labels(classes={"missed": (1,), "absent": (2,)}), blob(0)
    scores, corner = score_masks(truth, truth * 0, AFFINE, labels), truth * 0
    corner[0, 0, 0] = 1
    assert scores["missed"]["Dice"] == scores["missed"]["NSD"] == 0
    assert scores["missed"]["HD95"] > score_masks(truth, corner, AFFINE, labels)["missed"]["HD95"]
    assert math.isnan(scores["absent"]["Dice"]) and math.isnan(scores["absent"]["HD95"])


def test_regions_ignored_voxels_and_unannotated_classes():
    labels = Labels(classes={"whole": (1, 2), "core": (2,)}, region_order=(1, 2), ignore=7)
    truth, guess = np.array([[[0, 1, 2, 2, 7, 7]], [[0, 2, 2, 1, 2, 0]]], np.uint8)[:, None]
    scores = score_masks(truth, guess, AFFINE, labels)
    assert (scores["whole"]["Dice"], scores["core"]["Dice"], scores["whole"]["TN"]) == (1, 0.5, 1)
    assert list(score_masks(truth, guess, AFFINE, labels, ["core"])) == ["core"]


def test_folders_need_no_dataset_and_write_nnunets_keys(cli):
    for name, guess in (("=a", blob(0)), ("b", blob(0) * 0)):
        save(f"labels/{name}.nii.gz", blob(0) * 4, AFFINE)
        turned = ORIENTATIONS[17].apply_to(pqnet.Volume(guess[None] * 4, AFFINE))
        save(f"segs/{name}.nii", turned.array[0], turned.affine)
    assert "0.500" in cli("evaluate", "-r", "labels", "-p", "segs")
    summary = json.loads(Path("segs/summary.json").read_text())
    assert summary["mean"]["4"]["Dice"] == summary["foreground_mean"]["Dice"] == 0.5
    assert summary["metric_per_case"][0].keys() >= {"reference_file", "prediction_file", "metrics"}
    assert summary["mean"]["4"].keys() >= {"IoU", "TP", "FP", "FN", "TN", "n_pred", "n_ref", "HD95", "ASSD", "NSD"}
    with open("segs/metrics.csv") as file:
        assert [(row["case"], row["Dice"]) for row in csv.DictReader(file)] == [("'=a", "1.0"), ("b", "0.0")]
    assert Summary.load(Path("segs")).class_dice == {"4": 0.5}


def test_a_missing_or_mismatched_case_never_flatters_the_mean(cli, dataset):
    words = ("evaluate", "-r", dataset / "labelsTs", "-p", "segs")
    Path("segs").mkdir()
    Path("segs/phantom_06.nii.gz").write_bytes((dataset / "labelsTs/phantom_06.nii.gz").read_bytes())
    assert "phantom_07.nii.gz: has no prediction" in cli(*words, status=1)
    assert not Path("segs/summary.json").exists()
    assert "kidney_left" in cli(*words, "--chill")
    edit_json(dataset / "dataset.json", annotated={"phantom_06": ["liver"]})
    assert list(pqnet.evaluate(dataset / "labelsTs", "segs", allow_missing=True).class_dice) == ["liver"]
    rewrite("segs/phantom_06.nii.gz", lambda mask: mask * 3)
    assert "Number both alike" in cli(*words, "--chill", status=1)
    rewrite("segs/phantom_06.nii.gz", lambda mask: mask[2:])
    assert "another grid" in cli(*words, "--chill", status=1)


def test_statistics():
    scores = np.random.default_rng(0).normal(0.8, 0.05, (100, 1))
    mean, low, high = interval(scores)
    assert mean == pytest.approx(scores.mean()) and high - low == pytest.approx(4 * 0.005, rel=0.15)
    assert paired_p(scores[:, 0], scores[:, 0] + 0.001) < 1e-6 and paired_p(scores[:, 0], scores[:, 0]) == 1
