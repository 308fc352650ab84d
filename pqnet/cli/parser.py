"""Every verb and flag. Where nnU-Net has a flag for the same thing, its spelling works."""

import json
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from pqnet import __version__

CONFIGURATIONS = "3d_pqan, 2d_mpsht, 3d_unet, 2d_unet or 3d_cascade"


def setting(text: str) -> tuple[str, Any]:
    """NAME=VALUE. The value is JSON, or else plain text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"'{text}' should be NAME=VALUE, as in training.lr=3e-4")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _flag(parser: ArgumentParser, *names: str, help: str) -> None:
    parser.add_argument(*names, action="store_true", help=help)


def _dataset(parser: ArgumentParser) -> None:
    parser.add_argument("-d", "--dataset", help="a dataset's name or number; not needed if the workspace has one")


def _configuration(parser: ArgumentParser) -> None:
    _dataset(parser)
    parser.add_argument("-c", "--configuration", help=CONFIGURATIONS)


def _model(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--model", type=Path, help="a model's file or folder; by default the workspace's best")
    _configuration(parser)
    parser.add_argument(
        "-f", "--folds", nargs="+", metavar="FOLD", help="0 to 4, or all; by default every finished fold"
    )


def _scans(parser: ArgumentParser) -> None:
    parser.add_argument("-i", "--input", type=Path, required=True, help="a scan, or a folder of scans or DICOM series")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to write to")
    _model(parser)
    _flag(parser, "--any-intensity", help="accept scans whose values do not look like the training scans'")


def _settings(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set", type=setting, action="append", default=[], metavar="NAME=VALUE", help="change a setting of the plan"
    )


def _length(parser: ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="train for this many steps; by default the plan's")
    length.add_argument("--epochs", type=int, help="train for this many epochs of 250 steps")
    length.add_argument("--time", help="train for this long, such as 10m or 2h; validation comes on top")
    parser.add_argument("--seed", type=int, help="decides the first weights and every patch")
    _settings(parser)


def _plan(parser: ArgumentParser) -> None:
    parser.add_argument("-d", "--dataset", help="a folder, or a name or number in ., $PQNET_HOME/raw or $nnUNet_raw")
    parser.add_argument(
        "-c", "--configurations", nargs="+", default=[], help=f"{CONFIGURATIONS}; by default the recommended"
    )
    parser.add_argument(
        "--gpu-memory", "-gpu_memory_target", type=float, metavar="GB", help="plan for a GPU of this size"
    )
    parser.add_argument("--preset", choices=["default", "paper"], default="default", help="paper: the published recipe")
    parser.add_argument(
        "--split", choices=["synapse", "acdc", "flare", "none"], help="a paper's fixed split as fold 0, until `none`"
    )
    _flag(parser, "--imagenet", help="plan MPSHT at full size, to start from ImageNet weights")
    _settings(parser)
    _flag(parser, "--replan", "--clean", help="replace a plan that was edited or trained on")
    _flag(parser, "--no-preprocess", "--no_pp", help="write the plan only")
    _flag(parser, "--verify_dataset_integrity", help="has no effect: datasets are always checked")


def _train(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="DATASET CONFIGURATION FOLD",
        help=f"each may be left out. CONFIGURATION is {CONFIGURATIONS}. FOLD is 0 to 4, several, or all for one "
        "training on every case; without it, all five folds are trained",
    )
    _length(parser)
    parser.add_argument("--init", "-pretrained_weights", type=Path, metavar="MODEL", help="start from this model")
    parser.add_argument(
        "--imagenet", type=Path, nargs="*", metavar="FILE", help="start MPSHT from ImageNet: the hub's, or these files"
    )
    parser.add_argument("--tag", help="keep this training beside others, as CONFIGURATION__TAG")
    parser.add_argument(
        "-num_gpus", "--gpus", type=int, default=1, dest="gpus", help="share each fold among this many GPUs"
    )
    _flag(parser, "--overwrite", help="replace an earlier training of these folds")
    _flag(parser, "--tensorboard", help="also log for TensorBoard")
    _flag(parser, "--c", help="has no effect: an interrupted training always continues")


def _predict(parser: ArgumentParser) -> None:
    _scans(parser)
    parser.add_argument("--quality", choices=["fast", "balanced", "best"], default="balanced", help="default: balanced")
    parser.add_argument("-step_size", "--step-size", type=float, help="distance between tiles as a share of their size")
    parser.add_argument("--flips", action="store_const", const=True, help="average over the flips that the plan allows")
    parser.add_argument(
        "--disable_tta", action="store_const", const=False, dest="flips", help="no flips, even at --quality best"
    )
    _flag(parser, "--save_probabilities", "--probabilities", help="write an image of each class's probability")
    _flag(parser, "--uncertainty", help="write an image of the probability that a voxel is wrong")
    _flag(parser, "--per-class", help="write a binary mask for each class")
    _flag(parser, "--preview", help="write a picture of each mask on its scan")
    _flag(parser, "--dicom-seg", help="write DICOM-SEG for DICOM input")
    _flag(parser, "--continue_prediction", "--continue", help="skip scans that this model has already segmented")
    _flag(parser, "--overwrite", help="replace masks that pqnet did not write, or that were edited")
    parser.add_argument(
        "-num_parts", "--parts", type=int, default=1, dest="parts", help="share the scans among this many jobs"
    )
    parser.add_argument(
        "-part_id", "--part", type=int, default=0, dest="part", help="which of those jobs this is, from 0"
    )


def _evaluate(parser: ArgumentParser) -> None:
    parser.add_argument("-r", "--reference", type=Path, required=True, help="the true masks: a folder or a file")
    parser.add_argument("-p", "--prediction", type=Path, required=True, help="the masks to score")
    parser.add_argument("-o", "--output", type=Path, help="the folder for summary.json and metrics.csv; by default -p")
    parser.add_argument(
        "--labels", "-djfile", type=Path, help="a dataset.json with class names, regions and ignore label"
    )
    parser.add_argument("--tolerance", type=float, default=2.0, metavar="MM", help="of the surface Dice; default: 2")
    _flag(parser, "--chill", help="skip references that have no prediction")


def _check(parser: ArgumentParser) -> None:
    parser.add_argument("-d", "--dataset", help="a folder, or a dataset's name or number")


def _pretrain(parser: ArgumentParser) -> None:
    _configuration(parser)
    parser.add_argument("-i", "--input", type=Path, help="a folder of scans; by default the dataset's unlabelled ones")
    _length(parser)
    _flag(parser, "--overwrite", help="replace an earlier pre-training")


def _ablate(parser: ArgumentParser) -> None:
    _configuration(parser)
    parser.add_argument("-f", "--fold", default="0", help="default: 0")
    parser.add_argument(
        "--variant",
        type=setting,
        nargs="+",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="the settings of one variant; repeat it for more. By default the paper's ablations",
    )
    parser.add_argument("--seeds", type=int, default=3, help="trainings of each variant; default: 3")
    _length(parser)


def _select(parser: ArgumentParser) -> None:
    _dataset(parser)
    parser.add_argument("-c", "--configurations", nargs="+", default=[], help="compare only these")


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, help="the file to write")
    _model(parser)
    parser.add_argument("--format", choices=["pqnet", "onnx"], help="by default onnx for a name that ends in .onnx")
    _flag(parser, "--overwrite", help="replace the file")


def _report(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    _configuration(parser)


def _demo(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, default=Path("pqnet_demo"), help="default: pqnet_demo")
    parser.add_argument("--time", default="60s", help="how long to train; default: 60s")


VERBS = {
    "plan_and_preprocess": (_plan, "check a dataset, plan a model for it and preprocess it"),
    "train": (_train, "train one fold, several, or all five"),
    "predict": (_predict, "segment scans"),
    "evaluate": (_evaluate, "score masks against references"),
    "check": (_check, "check a dataset and show what it holds"),
    "select": (_select, "choose the best configuration, ensemble and postprocessing"),
    "export": (_export, "write a model as one file"),
    "report": (_report, "write a web page about a dataset and its model"),
    "pretrain": (_pretrain, "learn from scans without labels"),
    "ablate": (_ablate, "compare variants of a plan at an equal budget"),
    "explain": (_scans, "draw what a network sees in a scan"),
    "doctor": (lambda parser: None, "show versions and hardware, and name known problems"),
    "demo": (_demo, "run everything on a synthetic CT dataset"),
}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("pqnet", description="Self-configuring segmentation of medical images.")
    parser.add_argument("--version", action="version", version=f"pqnet {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for verb, (add_flags, summary) in VERBS.items():
        aliases = ["plan"] if verb == "plan_and_preprocess" else []
        own = verbs.add_parser(
            verb, aliases=aliases, help=summary, description=summary.capitalize() + ".", allow_abbrev=False
        )
        add_flags(own)
        if verb not in ("evaluate", "check", "export"):
            own.add_argument("-device", "--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
        own.set_defaults(verb=verb)
    return parser
