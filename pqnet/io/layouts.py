"""Turn a folder into a `Dataset`: nnU-Net, Decathlon, ACDC, BTCV, FLARE22, or plain images and labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pqnet.errors import PqnetError
from pqnet.io.dataset import Case, Dataset
from pqnet.io.description import Description, read_description
from pqnet.io.dicom_series import Series
from pqnet.io.discovery import CHANNEL, flat_names, group_channels, list_images, pairing_key, split_labels
from pqnet.io.formats import Source

IMAGE_FOLDERS = ("imagestr", "images", "image", "imgs", "img", "scans", "volumes")
LABEL_FOLDERS = ("labelstr", "labels", "label", "masks", "mask", "segs", "seg", "segmentations", "annotations", "gt")
HELD_OUT = re.compile(r"(test(ing)?|val(idation)?|tuning)([-_ ].*)?", re.IGNORECASE)
UNLABELLED = re.compile(r"imagesun|.*unlabel.*", re.IGNORECASE)
PATIENT = re.compile(r"((?:patient|subject|sub|pat)[-_]?[a-z]*\d+)[-_ .].*", re.IGNORECASE)

ACDC_CLASSES = "right_ventricle myocardium left_ventricle"
BTCV_CLASSES = (
    "spleen kidney_right kidney_left gallbladder oesophagus liver stomach aorta inferior_vena_cava "
    "portal_and_splenic_vein pancreas adrenal_right adrenal_left"
)
FLARE_CLASSES = (
    "liver kidney_right spleen pancreas aorta inferior_vena_cava adrenal_right adrenal_left gallbladder "
    "oesophagus stomach duodenum kidney_left"
)
# The papers' datasets come without a dataset.json; their file names give them away.
KNOWN = {
    "ACDC": (r"patient\d{3}_frame\d\d", ACDC_CLASSES),
    "BTCV": (r"img\d{4}", BTCV_CLASSES),
    "FLARE22": (r"FLARE22_Tr_\d{4}", FLARE_CLASSES),
}

Named = Sequence[tuple[str, Source]]


def _folders(root: Path, depth: int = 3) -> list[Path]:
    """`root` and the folders below it that are not held out for testing, shallowest first."""
    levels = [[root]]
    for _ in range(depth):
        below = (child for folder in levels[-1] for child in sorted(folder.iterdir()) if child.is_dir())
        levels.append([f for f in below if f.name[0] not in "._" and not HELD_OUT.fullmatch(f.name)])
    return [folder for level in levels for folder in level]


def _paired_folders(root: Path) -> tuple[Path, Path] | None:
    pairs = []
    for folder in _folders(root):
        children = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
        images, labels = (
            [children[name] for name in names if name in children] for names in (IMAGE_FOLDERS, LABEL_FOLDERS)
        )
        if images and labels:
            pairs.append((images[0], labels[0]))
            if folder == root:
                break
    if len(pairs) > 1:
        raise PqnetError(f"{root} holds several datasets: {', '.join(str(p[0].parent) for p in pairs[:5])}. Give one.")
    return pairs[0] if pairs else None


def _pair(images: Named, labels: Named, problems: list[str]) -> list[Case]:
    by_key: dict[str, list[tuple[str, Source]]] = defaultdict(list)
    for name, source in labels:
        by_key[pairing_key(name)].append((name, source))
    channels: dict[str, list[tuple[str, Source]]] = defaultdict(list)
    for name, source in images:
        found = CHANNEL.fullmatch(name)
        channels[found[1] if found and pairing_key(name) not in by_key else name].append((name, source))
    cases = []
    for name, members in sorted(channels.items()):
        members.sort(key=lambda member: member[0])
        names, sources = [member[0] for member in members], tuple(member[1] for member in members)
        maps = by_key.pop(pairing_key(name), [])
        patient = sources[0].patient if isinstance(sources[0], Series) else ""
        shown = sources[0].safe_name(name) if isinstance(sources[0], Series) else name
        if names not in ([name], [f"{name}_{n:04}" for n in range(len(names))]):
            problems.append(
                f"{shown}: has the images {', '.join(map(str, sources))}. Number channels from _0000, once each."
            )
        elif len(maps) > 1:
            problems.append(f"{shown}: has several label maps: {', '.join(str(m[1]) for m in maps)}. Keep one.")
        elif not maps:
            problems.append(f"{shown}: has no label map. Add one of the same name, or move the scan to imagesUn/.")
        else:
            cases.append(Case(shown, sources, maps[0][1], patient))
    problems += [
        f"{source}: no image has this label map's name. Add it, or remove the map."
        for maps in by_key.values()
        for _, source in maps
    ]
    return cases


def _find_cases(root: Path, problems: list[str]) -> list[Case]:
    if folders := _paired_folders(root):
        images, labels = (list_images(folder) for folder in folders)
        problems += images.problems + labels.problems
        return _pair(flat_names(images.images), flat_names(labels.images), problems)
    training = next((folder for folder in _folders(root, 2) if folder.name.lower() in ("training", "train")), root)
    aside = [f for f in training.iterdir() if HELD_OUT.fullmatch(f.name) or UNLABELLED.fullmatch(f.name)]
    listing = list_images(training, aside)
    scans, maps = split_labels(listing.images)
    if not maps:
        held = ", ".join(sorted(path.name for path in root.iterdir())[:8]) or "nothing"
        raise PqnetError(
            f"found no labelled scans in {root}, which holds {held}. Put scans in images/ and label maps of the same "
            "names in labels/, or put case_seg.nii.gz beside case.nii.gz."
        )
    problems += listing.problems
    named = flat_names([*scans, *maps])
    return _pair(named[: len(scans)], named[len(scans) :], problems)


def unlabelled_cases(folders: Sequence[Path], channels: int, problems: list[str]) -> tuple[Case, ...]:
    listings = [list_images(folder) for folder in folders]
    scans = split_labels([image for listing in listings for image in listing.images])[0]
    cases, failed = group_channels(flat_names(scans), channels)
    problems += [*failed, *(problem for listing in listings for problem in listing.problems)]
    return tuple(Case(name, tuple(sources)) for name, sources in cases.items())


def _described(cases: Sequence[Case], description: Description, problems: list[str]) -> tuple[Case, ...]:
    names = {case.name for case in cases}
    for key, entries in (("patients", description.patients), ("annotated", description.annotated)):
        problems += [
            f"dataset.json, {key}: there is no case '{name}'. Mend the name." for name in entries.keys() - names
        ]
    classes = description.labels.names if description.labels else []
    for name, annotated in description.annotated.items():
        problems += [f"dataset.json, annotated, {name}: '{c}' is not in labels." for c in annotated if c not in classes]
    if description.count not in (None, len(cases)):
        problems.append(
            f"dataset.json: numTraining is {description.count}, but {len(cases)} complete cases were found. "
            "Add the missing files, or mend the count."
        )

    def patient(case: Case) -> str:
        named = PATIENT.fullmatch(case.name)
        return description.patients.get(case.name) or case.patient or (named[1] if named else case.name)

    return tuple(replace(c, patient=patient(c), annotated=description.annotated.get(c.name)) for c in cases)


def open_dataset(folder: Path) -> Dataset:
    """Looks at names only. What is wrong is in `problems`, to be reported with what the voxels show."""
    described = (folder / "dataset.json").exists()
    description = read_description(folder / "dataset.json") if described else Description()
    problems = list(description.problems)
    listed = [Case(name, tuple(images), label) for name, (images, label) in sorted(description.files.items())]
    cases = _described(listed or _find_cases(folder, problems), description, problems)
    layout, usual = "described by dataset.json" if described else "plain folder", ""
    for name, (pattern, classes) in KNOWN.items():
        if cases and not described and all(re.fullmatch(pattern, case.name) for case in cases):
            layout, usual = f"{name} layout", classes
    extra = [path for path in _folders(folder, 2)[1:] if UNLABELLED.fullmatch(path.name)]
    extra = [path for path in extra if path.parent not in extra]
    unlabelled = unlabelled_cases(extra, len(cases[0].images) if cases else 1, problems)
    return Dataset(
        folder,
        layout,
        cases,
        unlabelled,
        description.channels,
        description.labels,
        tuple(usual.split()),
        tuple(problems),
    )
