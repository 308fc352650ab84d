"""Which axes may be mirrored without teaching the network that left is right."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from pqnet.labels import Labels

WORDS = (
    ("superior", "inferior", "upper", "lower", "cranial", "caudal"),
    ("anterior", "posterior", "front", "back", "ventral", "dorsal"),
    ("left", "right", "l", "r", "lt", "rt", "lk", "rk", "lkid", "rkid"),
)
CONSISTENT = 0.8  # the share of cases in which a class lies on the same side
NEGLIGIBLE = 0.02  # of the scan's extent


def _one_sided(offsets: np.ndarray) -> bool:
    offsets = offsets[~np.isnan(offsets)]
    return bool(len(offsets) and max(np.mean(offsets > NEGLIGIBLE), np.mean(offsets < -NEGLIGIBLE)) >= CONSISTENT)


def sidedness(labels: Labels, centres: np.ndarray, anatomical_axis: int) -> str | None:
    """Why an axis must not be mirrored, or None. `centres` is (cases, ids) along it, NaN where an id is absent."""
    for name in labels.names:
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        joined = anatomical_axis == 2 and any(word.startswith(("left", "right")) for word in words)
        if joined or set(words) & set(WORDS[anatomical_axis]):
            return f"'{name}' names a side"
    names: Sequence[str] = labels.names if labels.exclusive else [f"id {value}" for value in labels.ids[1:]]
    for n, name in enumerate(names):
        if _one_sided(centres[:, n] - 0.5):
            return f"'{name}' lies to one side"
    for first, second in itertools.combinations(range(len(names)), 2):
        if _one_sided(centres[:, first] - centres[:, second]):
            return f"'{names[first]}' keeps to one side of '{names[second]}'"
    return None
