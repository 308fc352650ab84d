"""The benchmark's datasets in nnU-Net's layout, which both tools read."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

BTCV, BTCV512, HIPPOCAMPUS, ACDC = "Dataset001_BTCV", "Dataset002_BTCV512", "Dataset003_Hippocampus", "Dataset004_ACDC"


def enlarge(source: Path, target: Path) -> None:
    """Double a scan or a label map in plane, to the 512 x 512 of a clinical CT."""
    image = nib.load(source)
    is_label = source.parent.name.startswith("labels")
    voxels = ndimage.zoom(
        image.get_fdata(dtype=np.float32), (2, 2, 1), order=0 if is_label else 1, grid_mode=True, mode="nearest"
    )
    halve = np.array([[0.5, 0, 0, -0.25], [0, 0.5, 0, -0.25], [0, 0, 1, 0], [0, 0, 0, 1]])
    nib.save(nib.Nifti1Image(np.rint(voxels).astype(np.uint8 if is_label else np.int16), image.affine @ halve), target)


def _lay_out(folder: Path, pairs: dict, channel: str, labels: dict[str, int], copy=shutil.copyfile) -> None:
    if (folder / "dataset.json").exists():
        return
    for part, cases in pairs.items():
        for kind in ("images", "labels"):
            (folder / f"{kind}{part}").mkdir(parents=True, exist_ok=True)
        for image, label in cases:
            name = image.name.removesuffix(".nii.gz").removesuffix("_0000")
            copy(image, folder / f"images{part}" / f"{name}_0000.nii.gz")
            copy(label, folder / f"labels{part}" / f"{name}.nii.gz")
    description = {"channel_names": {"0": channel}, "labels": labels, "numTraining": len(pairs["Tr"])}
    (folder / "dataset.json").write_text(json.dumps(description | {"file_ending": ".nii.gz"}))


def _pairs(folder: Path) -> dict:
    def files(name: str) -> list[Path]:
        return sorted((folder / name).glob("[!.]*.nii.gz"))

    return {p: list(zip(files(f"images{p}"), files(f"labels{p}"), strict=True)) for p in ("Tr", "Ts")}


def lay_out(data: Path, raw: Path) -> None:
    organs = json.loads((data / "BTCV/dataset.json").read_text())["labels"]
    _lay_out(raw / BTCV, _pairs(data / "BTCV"), "CT", organs)
    _lay_out(raw / BTCV512, _pairs(data / "BTCV"), "CT", organs, enlarge)
    parts = {"background": 0, "Anterior": 1, "Posterior": 2}
    _lay_out(raw / HIPPOCAMPUS, _pairs(data / "Task04_Hippocampus"), "MRI", parts)
    frames = {
        part: [
            (gt.with_name(gt.name.replace("_gt", "")), gt)
            for gt in sorted((data / "ACDC" / name).glob("*/*_gt.nii.gz"))
        ]
        for part, name in (("Tr", "training"), ("Ts", "testing"))
    }
    heart = {"background": 0, "right_ventricle": 1, "myocardium": 2, "left_ventricle": 3}
    _lay_out(raw / ACDC, frames, "MRI", heart)
