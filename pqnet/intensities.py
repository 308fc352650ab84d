"""What a scan's values say about it, and how they are scaled for the network."""

import math
from dataclasses import dataclass

import numpy as np

from pqnet.errors import PqnetError
from pqnet.plans import Channel
from pqnet.volume import Box, bounding_box

AIR_BELOW_HU = -500
SAMPLE_VOXELS = 2**18
RANGE_RATIO = 8

Range = tuple[float, float, float]  # the 0.5th, 50th and 99.5th percentile


def sample(voxels: np.ndarray) -> np.ndarray:
    """A regular sample of one channel."""
    step = max(1, math.floor((voxels.size / SAMPLE_VOXELS) ** (1 / max(1, sum(n > 1 for n in voxels.shape)))))
    return voxels[::step, ::step, ::step].astype(np.float64).ravel()


def value_range(voxels: np.ndarray) -> Range:
    low, median, high = np.percentile(sample(voxels), [0.5, 50, 99.5]).tolist()
    return low, median, high


def looks_like_hounsfield(values: Range) -> bool:
    """Fat or air well below zero, most voxels no denser than bone, and few denser than metal."""
    low, median, high = values
    return low < -30 and median < 500 and low + 50 < high < 5000


def content_box(array: np.ndarray) -> Box:
    """The box around all that is not air or padding in any channel, with a margin of two voxels."""
    content = array[0] > max(array[0].min(), AIR_BELOW_HU)
    for channel in array[1:]:
        content |= channel > max(channel.min(), AIR_BELOW_HU)
    return bounding_box(content, (2, 2, 2))


def check_range(voxels: np.ndarray, channel: Channel) -> None:
    """Refuse values that are not on the scale of the training scans, where the normalisation cannot make up for it."""
    low, _, high = values = value_range(voxels)
    if channel.normalisation in ("zscore", "rescale_to_0_1"):
        wrong = looks_like_hounsfield(values) and low < -800 and channel.scan_range[0] > -30
    elif channel.hounsfield:
        wrong = not looks_like_hounsfield(values)
    else:
        span = channel.scan_range[1] - channel.scan_range[0]
        wrong = high - low > span * RANGE_RATIO or np.ptp(sample(voxels)) < span / RANGE_RATIO
        wrong |= looks_like_hounsfield(values) and channel.scan_range[0] > -30
    if wrong:
        trained = "CT in Hounsfield units" if channel.hounsfield else f"'{channel.name}'"
        raise PqnetError(
            f"its values run from {low:.4g} to {high:.4g}, but the model was trained on {trained} with values from "
            f"{channel.scan_range[0]:.4g} to {channel.scan_range[1]:.4g}. It is another modality or was rescaled. "
            "Give the original scan, or pass --any-intensity if it is right."
        )


@dataclass(frozen=True)
class Scaling:
    """Clip to low..high, subtract the offset, divide by the unit."""

    low: float
    high: float
    offset: float
    unit: float

    @classmethod
    def fit(cls, voxels: np.ndarray, channel: Channel) -> "Scaling":
        if channel.normalisation == "ct":
            return cls(*channel.window, channel.mean, channel.deviation)
        low, high = float(voxels.min()), float(voxels.max())
        if channel.normalisation == "zscore":
            values = sample(voxels)
            return cls(low, high, float(values.mean()), float(values.std()) or high - low or 1)
        if channel.normalisation == "rescale_to_0_1":
            return cls(low, high, low, high - low or 1)
        return cls(low, high, 0, 255 if channel.normalisation == "rgb_to_0_1" else 1)

    @property
    def fill(self) -> float:
        """The scaled value of air or padding."""
        return (self.low - self.offset) / self.unit
