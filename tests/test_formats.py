"""One contract for all readers, and each format's own traps."""

import gzip
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import run_limited, save
from PIL import Image
from scipy.spatial.transform import Rotation

from pqnet.errors import PqnetError
from pqnet.io.formats import output_ending, read, write
from pqnet.io.loading import read_mask, read_mask_for, read_scan

VOXELS = np.random.default_rng(0).integers(0, 2000, (21, 16, 7)).astype(np.int16)
AFFINE = np.eye(4)
AFFINE[:3] = np.column_stack(
    [Rotation.from_euler("xyz", (9, -14, 25), True).as_matrix() * (0.8, -1.1, 2.5), (5, -6, 7)]
)
LPS = np.diag([-1, -1, 1, 1])


def by_nibabel(kind=nib.Nifti1Image, order="<", unit="mm", codes=(1, 1)):
    def make(path):
        image = kind(VOXELS, None, kind.header_class(endianness=order))
        scale = {"mm": 1, "meter": 1e-3, "micron": 1e3}[unit]
        scaled = np.diag([scale, scale, scale, 1]) @ AFFINE
        image.set_qform(scaled, codes[0])
        image.set_sform(scaled, codes[1])
        image.header.set_xyzt_units(unit)
        image.set_data_dtype(np.int16)
        nib.save(image, path)

    return make


def itk_image(voxels=VOXELS):
    image, spacing = sitk.GetImageFromArray(voxels.T), np.linalg.norm(AFFINE[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin((LPS @ AFFINE)[:3, 3].tolist())
    image.SetDirection(((LPS @ AFFINE)[:3, :3] / spacing).ravel().tolist())
    return image


def by_itk(compressed):
    return lambda path: sitk.WriteImage(itk_image(), str(path), compressed)


def itk_affine(image):
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()])
    return LPS @ affine


WRITERS = {
    "plain.nii": by_nibabel(),
    "packed.nii.gz": by_nibabel(),
    "big_endian.nii.gz": by_nibabel(order=">"),
    "two.nii.gz": by_nibabel(nib.Nifti2Image),
    "pair.hdr": by_nibabel(nib.Nifti1Pair),
    "pair_two.hdr": by_nibabel(nib.Nifti2Pair, ">"),
    "metres.nii": by_nibabel(unit="meter"),
    "microns.nii": by_nibabel(unit="micron"),
    "qform.nii": by_nibabel(codes=(1, 0)),
    "sform.nii": by_nibabel(codes=(0, 2)),
    "itk.nii.gz": by_itk(True),
    "raw.nrrd": by_itk(False),
    "packed.nrrd": by_itk(True),
    "detached.nhdr": by_itk(True),
    "raw.mha": by_itk(False),
    "packed.mha": by_itk(True),
    "detached.mhd": by_itk(False),
    "surfer.mgz": lambda path: nib.save(nib.MGHImage(VOXELS, AFFINE), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_contract(name):
    """The right voxels and geometry; and a mask that other readers put in the same place."""
    WRITERS[name](Path(name))
    volume = read(name)
    assert np.array_equal(volume.array[0], VOXELS)
    assert np.allclose(volume.affine, AFFINE, atol=1e-4)
    mask, written = (VOXELS % 5).astype(np.uint8), Path("out", "mask" + output_ending(Path(name)))
    write(written, volume.with_voxels(mask))
    assert np.array_equal(read(written).array[0], mask)
    if "two" in name:  # ITK has no NIfTI-2
        assert np.allclose(nib.load(written).affine, AFFINE, atol=1e-4)
    else:
        other = sitk.ReadImage(str(written))
        assert np.array_equal(sitk.GetArrayFromImage(other).T, mask)
        assert np.allclose(itk_affine(other), AFFINE, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in WRITERS if "detached" not in name and "pair" not in name])
def test_truncated_files_are_refused_by_name(name):
    WRITERS[name](path := Path(name))
    data = path.read_bytes()
    for length in (0, 100, len(data) * 3 // 4):
        path.write_bytes(data[:length])
        with pytest.raises(PqnetError, match=name):
            read(path)


@pytest.mark.parametrize("name", ["packed.nii.gz", "packed.nrrd", "packed.mha", "surfer.mgz", "a.png"])
def test_one_damaged_bit_is_found(name):
    WRITERS.get(name, Image.fromarray(VOXELS[:, :, 0].astype(np.uint16)).save)(path := Path(name))
    data = path.read_bytes()
    for place in range(len(data) // 2, len(data) - 20, len(data) // 25):
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        with pytest.raises(PqnetError, match=name):
            read(path)


def test_spacing_in_pixdim_beats_an_sform_of_one_millimetre():
    image = nib.Nifti1Image(VOXELS, np.diag([-1.0, -1, 1, 1]))
    image.header.set_zooms((1.5, 1.5, 10))
    nib.save(image, "a.nii")
    volume = read("a.nii")
    assert np.allclose(volume.affine, itk_affine(sitk.ReadImage("a.nii")))
    assert volume.spacing_mm.tolist() == [1.5, 1.5, 10]
    write(Path("mask.nii"), volume.with_voxels(np.ones(VOXELS.shape, np.uint8)))
    for key in ("pixdim", "srow_x", "srow_z", "sform_code", "qform_code"):
        assert np.array_equal(nib.load("mask.nii").header[key], nib.load("a.nii").header[key])


@pytest.mark.parametrize("codes", [(1, 1), (1, 2), (2, 2), (2, 1), (1, 4)])
def test_where_qform_and_sform_disagree_we_follow_itk(codes):
    image = nib.Nifti1Image(VOXELS, None)
    image.set_qform(np.diag([2.0, 2, 2, 1]), codes[0])
    image.set_sform(np.diag([-2.0, 2, 2, 1]), codes[1])
    nib.save(image, "a.nii")
    assert np.allclose(read("a.nii").affine, itk_affine(sitk.ReadImage("a.nii")))


def test_scaled_values_are_read_and_the_mask_is_not_scaled():
    image = nib.Nifti1Image(VOXELS, AFFINE)
    image.header.set_slope_inter(0.5, -1024)
    image.header["descrip"] = b"Doe^Jane"
    nib.save(image, "a.nii.gz")
    volume = read("a.nii.gz")
    assert np.array_equal(volume.array[0], VOXELS * 0.5 - 1024)
    write(Path("mask.nii"), volume.with_voxels(np.full(VOXELS.shape, 3, np.uint8)))
    assert nib.load("mask.nii").get_data_dtype() == np.uint8 and (nib.load("mask.nii").get_fdata() == 3).all()
    assert b"Jane" not in Path("mask.nii").read_bytes()


def test_slight_skew_is_kept_and_a_strong_one_refused():
    skewed = np.eye(4)
    skewed[0, 1] = 0.004
    save("a.nii", VOXELS, skewed)
    assert np.allclose(read_scan([Path("a.nii")]).affine, skewed, atol=1e-4)
    skewed[1, 2] = 0.4
    save("a.nii", VOXELS, skewed)
    with pytest.raises(PqnetError, match="tilted gantry"):
        read_scan([Path("a.nii")])


def test_a_fourth_axis_is_channels():
    save("one.nii", VOXELS[..., None])
    save("two.nii", np.stack([VOXELS, -VOXELS], -1))
    assert read("one.nii").array.shape == (1, *VOXELS.shape)
    assert np.array_equal(read("two.nii").array[1], -VOXELS)


def test_upper_case_endings():
    for name in ("a.nii.gz", "b.nrrd", "c.mha"):
        by_itk(True)(name)
        assert np.array_equal(read(Path(name).rename(name.upper())).array[0], VOXELS)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
@pytest.mark.parametrize("bands", [1, 3, 4])
def test_pictures(name, bands):
    pixels = VOXELS[:, :, :bands].astype(np.uint8)
    Image.fromarray(pixels.squeeze()).save(name)
    volume = read(name)
    assert np.array_equal(volume.array[..., 0].T, pixels[..., :3]) and not volume.calibrated
    write(Path("mask_" + name), volume.with_voxels(volume.array[0] % 3))
    assert np.array_equal(np.array(Image.open("mask_" + name)), pixels[..., 0] % 3)


def test_a_palette_mask_gives_its_indices():
    picture = Image.fromarray((VOXELS[:, :, 0] % 3).astype(np.uint8))
    picture.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    picture.save("a.png")
    assert np.array_equal(read_mask(Path("a.png")).array[0, :, :, 0].T, VOXELS[:, :, 0] % 3)
    picture.convert("RGB").save("a.png")
    with pytest.raises(PqnetError, match="colours"):
        read_mask(Path("a.png"))


@pytest.mark.parametrize("way", ["sidecar", "imagej", "pages"])
def test_tiff_stacks(way):
    if way == "imagej":
        notes = {"axes": "ZYX", "unit": "um", "spacing": 3000}
        tifffile.imwrite("a_0000.tif", VOXELS.T, imagej=True, resolution=(1 / 500, 1 / 2000), metadata=notes)
    else:
        Path("a.json").write_text(json.dumps({"spacing": [3, 2, 0.5]}))
        for part in VOXELS.T if way == "pages" else [VOXELS.T]:
            tifffile.imwrite("a_0000.tif", part, append=True)
    volume = read("a_0000.tif")
    assert np.array_equal(volume.array[0], VOXELS) and np.allclose(volume.spacing_mm, (0.5, 2, 3))
    write(Path("out/a.tif"), volume.with_voxels((VOXELS % 3).astype(np.uint8)))
    assert np.array_equal(tifffile.imread("out/a.tif").T, VOXELS % 3)
    assert np.allclose(read("out/a.tif").spacing_mm, (0.5, 2, 3))


def write_segments(path, image, names):
    for n, (name, layer, value) in enumerate(names):
        for key, text in {"Name": name, "Layer": layer, "LabelValue": value}.items():
            image.SetMetaData(f"Segment{n}_{key}", str(text))
    sitk.WriteImage(image, path, True)


def test_slicer_segments_go_by_name_and_may_be_cropped():
    by_itk(True)("scan.nrrd")
    mask = np.zeros(VOXELS.shape, np.uint8)
    mask[3:6, 4:8, 2:4], mask[7, 5, 3] = 1, 2
    write_segments("a.seg.nrrd", itk_image(mask)[2:9, 4:9, 1:5], [("Tumour", 0, 1), ("liver", 0, 2)])
    found = read_mask_for(read("scan.nrrd"), Path("a.seg.nrrd"), {"liver": 1, "tumour": 5})
    assert np.array_equal(found, np.array([0, 5, 1])[mask])


def test_slicer_layers_merge_unless_they_overlap():
    first, second = (VOXELS < 500).astype(np.uint8), (VOXELS > 1500).astype(np.uint8)
    write_segments("a.seg.nrrd", sitk.Compose(itk_image(first), itk_image(second)), [("a", 0, 1), ("b", 1, 1)])
    assert np.array_equal(read_mask(Path("a.seg.nrrd")).array[0], first + 2 * second)
    write_segments("a.seg.nrrd", sitk.Compose(itk_image(first), itk_image(first)), [("a", 0, 1), ("b", 1, 1)])
    with pytest.raises(PqnetError, match="'a' and 'b' overlap"):
        read("a.seg.nrrd")


def test_oversized_files_are_refused_under_a_memory_cap():
    Path("bad").mkdir()
    header = nib.Nifti1Image(VOXELS, AFFINE).header
    header["vox_offset"] = 352
    zeros = gzip.compress(bytes(2**26), 9) * 64  # 4 GB
    Path("bad/expands.nii.gz").write_bytes(gzip.compress(header.binaryblock) + zeros)
    header.set_data_shape((30000, 30000, 30000))
    Path("bad/claims.nii").write_bytes(header.binaryblock + bytes(1000))
    nrrd = "NRRD0004\ntype: short\ndimension: 3\nsizes: {0} {0} {0}\nendian: little\nencoding: gzip\n\n"
    Path("bad/huge.nrrd").write_bytes(nrrd.format(9000).encode() + zeros[:100])
    Path("bad/short.nrrd").write_bytes(nrrd.format(1200).encode() + gzip.compress(bytes(100)))
    Path("bad/long.nrrd").write_bytes(nrrd.format(10).encode() + zeros)
    done = run_limited(["evaluate", "-r", "bad", "-p", "bad"], "RLIMIT_DATA", 2**30)
    causes = {"expands": "expands", "claims": "the limit", "huge": "the limit", "short": "fewer", "long": "expands"}
    for name, cause in causes.items():
        assert any(f"bad/{name}." in line and cause in line for line in done.stderr.splitlines()), done.stderr
    assert done.returncode == 1 and "Traceback" not in done.stderr


@pytest.mark.parametrize("target", ["b.nii", "b.hdr", "b.nrrd", "b.mha"])
@pytest.mark.parametrize("source", ["plain.nii", "pair.hdr", "raw.nrrd"])
def test_a_volume_can_be_written_in_another_format(source, target):
    WRITERS[source](Path(source))
    write(target, read(source))
    assert np.allclose(itk_affine(sitk.ReadImage(target)), AFFINE, atol=1e-3) and np.array_equal(
        read(target).array[0], VOXELS
    )
