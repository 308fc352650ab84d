"""From logits on the network's grid back to the scan's, block by block, so that memory does not grow with both."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pqnet.labels import Labels
from pqnet.preprocessing.prepare import Placement
from pqnet.preprocessing.resampling import AxisMap, resample, sources, targets
from pqnet.volume import Box, box_shape, within

BLOCK_VALUES = 2**23

# Given rows of the network's grid, yields their logits (outputs, z, rows, x) in consecutive slabs.
Slabs = Callable[[slice], Iterator[Tensor]]


@dataclass(frozen=True)
class Block:
    box: Box  # in the cropped, oriented scan
    maps: tuple[AxisMap, ...]  # from the network's grid to that
    logits: Tensor  # the part of the network's grid that the box reads


def blocks(placement: Placement, slabs: Slabs, outputs: int, max_rows: int | None = None) -> Iterator[Block]:
    """Cover the cropped scan. `slabs` is asked for about `max_rows` rows at a time."""
    maps = tuple(axis.inverse() for axis in placement.maps)
    depth, height, width = box_shape(placement.box)
    bands = math.ceil(placement.grid[1] / (max_rows or placement.grid[1]))
    rows = math.ceil(height / bands)
    values = max(outputs * math.prod(placement.grid), depth * height * width) // bands
    step = max(1, depth * BLOCK_VALUES // max(values, 1))
    for top in range(0, height, rows):
        band = slice(top, min(top + rows, height))
        stream = slabs(maps[1].sources(band))
        held: list[Tensor] = []
        first = end = 0
        for start in range(0, depth, step):
            box = (slice(start, min(start + step, depth)), band, slice(0, width))
            wanted = maps[0].sources(box[0])
            while end < wanted.stop:
                held.append(next(stream))
                end += held[-1].shape[1]
            while first + held[0].shape[1] <= wanted.start:
                first += held.pop(0).shape[1]
            parts, offset = [], first
            for slab in held:
                parts.append(slab[:, max(wanted.start - offset, 0) : max(wanted.stop - offset, 0)])
                offset += slab.shape[1]
            yield Block(box, maps, torch.cat(parts, 1))


def block_mask(block: Block, labels: Labels) -> np.ndarray:
    """The label ids that resampling every class and taking the best would give.

    A class can win only near a voxel where it beats the background, so each is resampled in that box alone.
    """
    margins, held = labels.margins(block.logits), sources(block.maps, block.box)
    planes, columns = (margins.amax(3) > 0).cpu().numpy(), (margins.amax((1, 2)) > 0).cpu().numpy()
    best = margins.new_zeros(box_shape(block.box))
    winner = torch.zeros_like(best, dtype=torch.uint8)
    for n in np.flatnonzero(columns.any(1)).tolist():
        spans = [
            np.flatnonzero(line) + s.start
            for line, s in zip((planes[n].any(1), planes[n].any(0), columns[n]), held, strict=True)
        ]
        reached = targets(block.maps, tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans))
        box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(reached, block.box, strict=True))
        if min(box_shape(box)) > 0:
            margin = resample(margins[n][within(sources(block.maps, box), held)], block.maps, box)
            place = within(box, block.box)
            winner[place].masked_fill_(margin > best[place], n + 1)
            if labels.exclusive:
                best[place].clamp_min_(margin)
    codes, ids = winner.cpu().numpy(), np.array((0, *labels.painted_ids), labels.dtype)
    return codes if np.array_equal(ids, np.arange(len(ids))) else ids[codes]


def block_probabilities(block: Block, labels: Labels) -> Iterator[tuple[Box, np.ndarray]]:
    """(classes, ...) for parts of the block."""
    held, (planes, *rest) = sources(block.maps, block.box), block.box
    step = max(1, BLOCK_VALUES // (labels.outputs * math.prod(box_shape(tuple(rest)))))
    for start in range(planes.start, planes.stop, step):
        box = (slice(start, min(start + step, planes.stop)), *rest)
        logits = resample(block.logits[:, *within(sources(block.maps, box), held)], block.maps, box)
        yield box, labels.probabilities(logits).cpu().numpy()


def restore(placement: Placement, covering: Iterable[Block], labels: Labels) -> np.ndarray:
    """The mask on the scan's exact grid and in its axis order."""
    mask = np.zeros(placement.shape, labels.dtype)
    for block in covering:
        mask[placement.box][block.box] = block_mask(block, labels)
    return placement.orientation.undo(mask)
