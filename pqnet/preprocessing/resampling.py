"""Resampling, one axis at a time and on any part of a volume, so that large ones go through in slabs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pqnet.labels import id_boxes
from pqnet.volume import Box, box_shape

BAND = 64  # targets per matrix product: enough to be fast, and few enough that time grows with the length only


@dataclass(frozen=True)
class AxisMap:
    """Spreads `source` voxels over `target` voxels that span the same length.

    A target is the linear interpolation of its sources when enlarging, and their mean by area when shrinking.
    """

    source: int
    target: int
    nearest: bool = False

    def inverse(self) -> "AxisMap":
        return AxisMap(self.target, self.source, self.nearest)

    @property
    def _scale(self) -> float:
        return self.source / self.target

    @property
    def _reach(self) -> float:
        return (max(self._scale, 1) + 1) / 2

    def sources(self, targets: slice) -> slice:
        """The sources that `targets` read."""
        first, last = ((n + 0.5) * self._scale - 0.5 for n in (targets.start, targets.stop - 1))
        return slice(max(math.floor(first - self._reach) + 1, 0), min(math.ceil(last + self._reach), self.source))

    def targets(self, sources: slice) -> slice:
        """The targets that read any of `sources`."""
        first = (sources.start - self._reach + 0.5) / self._scale - 0.5
        last = (sources.stop - 1 + self._reach + 0.5) / self._scale - 0.5
        return slice(max(math.floor(first) + 1, 0), min(math.ceil(last), self.target))

    def weights(self, targets: slice) -> np.ndarray:
        """(targets, their sources)."""
        sources = self.sources(targets)
        centres = (np.arange(targets.start, targets.stop)[:, None] + 0.5) * self._scale - 0.5
        distances = np.abs(np.arange(sources.start, sources.stop) - centres)
        weights = np.clip(self._reach - distances, 0, 1)
        if self.nearest and self._scale < 1:
            weights = (distances < distances.min(1, keepdims=True) + 1e-9) * 1.0
        normalised: np.ndarray = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        return normalised


Maps = Sequence[AxisMap]


def sources(maps: Maps, box: Box) -> Box:
    return tuple(axis.sources(span) for axis, span in zip(maps, box, strict=True))


def targets(maps: Maps, box: Box) -> Box:
    return tuple(axis.targets(span) for axis, span in zip(maps, box, strict=True))


def _along(x: Tensor, dim: int, axis: AxisMap, span: slice) -> Tensor:
    origin, parts = axis.sources(span).start, []
    for start in range(span.start, span.stop, BAND):
        band = slice(start, min(start + BAND, span.stop))
        weights = torch.from_numpy(axis.weights(band)).to(x.device)
        part = x.narrow(dim, axis.sources(band).start - origin, weights.shape[1])
        if dim == -1:
            parts.append(part @ weights.T)
        elif dim == -2:
            parts.append(weights @ part)
        else:
            parts.append((weights @ part.flatten(-2)).unflatten(-1, part.shape[-2:]))
    return torch.cat(parts, dim) if parts[1:] else parts[0]


def resample(x: Tensor, maps: Maps, box: Box) -> Tensor:
    """The targets in `box`, from the float32 `x` (..., z, y, x) that holds exactly `sources(maps, box)`."""
    for n in sorted(range(3), key=lambda n: maps[n].target / maps[n].source):
        if maps[n].source != maps[n].target:
            x = _along(x, n - 3, maps[n], box[n])
    return x


def to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """A float32 copy of any view."""
    return torch.from_numpy(np.array(array, np.float32, order="C")).to(device)


def resample_codes(codes: np.ndarray, maps: Maps, device: torch.device) -> np.ndarray:
    """Each voxel takes the class that covers most of it, but a thin class is favoured until it keeps its volume."""
    if all(axis.source == axis.target for axis in maps):
        return np.ascontiguousarray(codes)
    shape = [axis.target for axis in maps]
    boxes = {code: targets(maps, box) for code, box in id_boxes(codes).items()}
    background = torch.ones(shape, device=device, dtype=torch.float16)
    best = torch.zeros_like(background)
    result = torch.zeros(shape, dtype=torch.uint8, device=device)
    for code, box in boxes.items():
        share = resample(to_tensor(codes[sources(maps, box)] == code, device), maps, box)
        background[box] -= share
        volume = min(max(round(float(share.sum())), 1), math.prod(box_shape(box)))
        if int((share > 0.5).sum()) < 0.8 * volume:
            threshold = float(share[share > 0].sort(descending=True).values[:volume][-1]) if share.any() else 0.5
            share = share * (1.02 * (1 - threshold) / threshold)
        share = share.clamp_max(1e4).half()
        result[box].masked_fill_(share > best[box], code)
        best[box] = torch.maximum(best[box], share)
    return result.masked_fill_(best <= background, 0).cpu().numpy()
