"""Where patches come from and how they are distorted. A draw depends only on (seed, step, place in the batch)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pqnet.plans import Plan
from pqnet.preprocessing.store import StoredCase
from pqnet.volume import Box

OVERHANG = 0.125  # of its side, that a patch may reach beyond the scan
ISOTROPIC_RATIO = 3
BEND_KNOTS = 5  # along each side of the patch
BEND = 0.05  # the furthest that a knot moves, as a share of the side


@dataclass(frozen=True)
class Draw:
    case: int
    box: Box  # all that the patch reads of the case
    centre: np.ndarray  # in that box, in voxels
    matrix: np.ndarray  # from offsets in the patch to offsets in the case
    bend: np.ndarray | None  # (3, *knots): further offsets in the case, on a coarse grid over the patch
    seed: int  # for the intensity augmentation


class Sampler:
    def __init__(self, cases: Sequence[StoredCase], plan: Plan) -> None:
        self.plan, self.tile = plan, np.array(plan.tile)
        self.spacing = np.array((1.0, *plan.preprocessing.spacing_mm)[-3:])
        self.shapes = np.array([case.array("codes").shape for case in cases])
        # Stacks are drawn by their number of slices, volumes alike.
        sizes = self.shapes[:, 0] if plan.dims == 2 else np.ones(len(cases))
        self.case_odds = np.cumsum(sizes) / sizes.sum()
        self.centres: dict[int, dict[int, np.ndarray]] = {}
        for n, case in enumerate(cases):
            listed = np.array(case.array("centres"))
            for code in np.unique(listed[:, 0]).tolist():
                self.centres.setdefault(code, {})[n] = listed[listed[:, 0] == code, 1:]
        self.holders = {code: list(cases) for code, cases in self.centres.items()}
        self.classes = sorted(code for code in self.centres if code)

    def _place(self, rng: np.random.Generator, index: int) -> tuple[int, np.ndarray]:
        share = self.plan.training.foreground_share
        turn = int((index + 1) * share)
        case = min(int(np.searchsorted(self.case_odds, rng.random())), len(self.shapes) - 1)
        code = 0
        if self.classes and turn > int(index * share):
            code = self.classes[turn % len(self.classes)]  # classes take turns, whatever their size
            case = self.holders[code][rng.integers(len(self.holders[code]))]
        shape, reach = self.shapes[case], (self.tile - 1) / 2
        low = np.minimum(reach - OVERHANG * (self.tile - 1), (shape - 1) / 2 - OVERHANG / 2 * (self.tile - 1))
        centre = rng.uniform(low - 0.5, shape - 0.5 - low)
        if (listed := self.centres.get(code, {}).get(case)) is not None:
            centre = listed[rng.integers(len(listed))] + rng.uniform(-0.6, 0.6, 3) * reach
        # On the voxel lattice, a patch that is not rotated or scaled is not blurred either.
        return case, np.rint(centre.clip(low, shape - 1 - low) - reach) + reach

    def _distortion(self, rng: np.random.Generator) -> np.ndarray:
        settings, dims, matrix = self.plan.training.augmentation, self.plan.dims, np.eye(3)
        if rng.random() < settings.rotation_probability:
            for first, second in ((1, 2), (0, 1), (0, 2))[: 1 if dims == 2 else 3]:
                # Turning thick slices out of their plane would only smear them.
                if max(self.spacing[[first, second]]) <= ISOTROPIC_RATIO * min(self.spacing[[first, second]]):
                    angle, turn = np.radians(rng.uniform(-1, 1) * settings.rotation_degrees), np.eye(3)
                    turn[np.ix_([first, second], [first, second])] = [
                        [np.cos(angle), -np.sin(angle)],
                        [np.sin(angle), np.cos(angle)],
                    ]
                    matrix = turn @ matrix
            matrix = matrix * self.spacing / self.spacing[:, None]
        if rng.random() < settings.scale_probability:
            matrix[:, -dims:] *= np.exp(rng.uniform(*np.log(sorted(settings.scale))) + rng.uniform(-0.07, 0.07, dims))
        for axis in self.plan.flips:
            matrix[:, axis - dims] *= rng.choice([-1, 1])
        return matrix

    def draw(self, step: int, place: int) -> Draw:
        rng = np.random.default_rng([self.plan.training.seed, step, place])
        case, centre = self._place(rng, step * self.plan.training.batch + place)
        matrix, shape = self._distortion(rng), self.shapes[case]
        reach, bend = np.abs(matrix) @ (self.tile - 1) / 2, None
        if rng.random() < self.plan.training.augmentation.bend_probability:
            furthest = BEND * (self.tile - 1)
            reach, bend = reach + furthest, (rng.uniform(-1, 1, (*[BEND_KNOTS] * self.plan.dims, 3)) * furthest).T
        first = np.floor(centre - reach).clip(0, shape - 1).astype(int)
        last = np.ceil(centre + reach).clip(0, shape - 1).astype(int)
        box = tuple(slice(a, b + 1) for a, b in zip(first.tolist(), last.tolist(), strict=True))
        return Draw(case, box, centre - first, matrix, bend, int(rng.integers(2**63)))
