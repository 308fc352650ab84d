"""Patch, strides, kernels and widths for a budget of voxels, and the memory that they take."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pqnet.plans import MAX_STAGES, Backbone, Hardware, Mpsht, Plan, Pqan

GIB = 2**30
SHORTEST_POOLED_EDGE = 4
ROUNDING = 1.15  # how far a patch may exceed its budget to be a multiple of the strides


@dataclass(frozen=True)
class Budget:
    """What one kind of hardware can train in reasonable time."""

    patch_voxels: int
    batch: tuple[int, int]  # for a full patch, and the most for a small one
    coverage: float  # spacing is coarsened until a patch sees this share of a median scan,
    voxels_across: float  # or the thinnest class is this many voxels thick
    widths: tuple[int, ...]
    unfolded_widths: tuple[int, ...]
    attention_tokens: int  # the most positions that attention, and so the two coarsest stages, may have
    attention_width: int
    steps: tuple[int, int]
    lr: float
    mpsht: dict[str, Any]


SMALL_MPSHT = {
    "stem_width": 32,
    "stage_widths": (32, 64, 96),
    "stage_blocks": (1, 1, 1),
    "bottlenecks": False,
    "token_width": 64,
    "layers": 2,
    "additive_skips": True,
    "decoder_widths": (64, 32, 32),
    "decoder_convolutions": 1,
}
MEDIUM_MPSHT = {
    "stage_widths": (64, 128, 256),
    "stage_blocks": (2, 2, 2),
    "bottlenecks": False,
    "token_width": 256,
    "layers": 4,
    "decoder_widths": (128, 64, 48, 32),
}
CPU = Budget(
    patch_voxels=64**3,
    batch=(2, 2),
    coverage=1 / 6,
    voxels_across=1.5,
    widths=(32, 64, 96, 128),
    unfolded_widths=(16, 32, 48, 64, 64),  # from 8 channels, a class may not start in a short training
    attention_tokens=512,
    attention_width=64,
    steps=(1500, 6000),
    lr=5e-3,
    mpsht=SMALL_MPSHT,
)
GPU = Budget(
    patch_voxels=96 * 160**2,
    batch=(2, 8),
    coverage=1 / 4,
    voxels_across=3,
    widths=(64, 128, 256, 320),
    unfolded_widths=(16, 64, 128, 256, 320),
    attention_tokens=4800,
    attention_width=256,
    steps=(5000, 60000),
    lr=2e-3,
    mpsht=MEDIUM_MPSHT,
)
BUDGETS = {
    ("cpu", 3): CPU,
    ("cpu", 2): replace(CPU, patch_voxels=128**2, batch=(8, 16), coverage=1 / 4, voxels_across=2),
    ("gpu", 3): GPU,
    ("gpu", 2): replace(GPU, patch_voxels=256**2, batch=(16, 64), attention_tokens=256),
}


def budget_for(hardware: Hardware, dims: int) -> Budget:
    return BUDGETS["cpu" if hardware.gpu_memory_gb is None else "gpu", dims]


def fit_patch(shape: np.ndarray, spacing: np.ndarray, voxels: float) -> np.ndarray:
    """Shrink `shape` to `voxels`, always along its longest side in millimetres."""
    patch = np.maximum(shape, 1.0)
    while patch.prod() > voxels:
        patch[np.argmax(patch * spacing * (patch > 1))] /= 1.01
    return patch


def round_patch(patch: np.ndarray, step: np.ndarray, voxels: float) -> tuple[int, ...]:
    rounded = np.maximum(np.rint(patch / step), 1) * step
    while rounded.prod() > ROUNDING * voxels and (rounded > step).any():
        axis = np.argmax(rounded / patch * (rounded > step))
        rounded[axis] -= step[axis]
    return tuple(int(n) for n in rounded)


def plan_backbone(patch: np.ndarray, spacing: np.ndarray, budget: Budget, folded: bool) -> Backbone:
    """Halve an axis while it is long enough and its spacing is within twice the finest."""
    widths = budget.widths if folded else budget.unfolded_widths
    strides: list[list[int]] = []
    kernels = []
    for stage in range(MAX_STAGES):
        long = patch >= SHORTEST_POOLED_EDGE
        halved = long & (spacing < 2 * spacing[long].min(initial=np.inf)) & (folded or stage > 0)
        if (stage and not halved.any()) or (
            stage >= len(widths) and patch.prod() * np.prod(strides[-1]) <= budget.attention_tokens
        ):
            break
        stride = 1 + halved
        patch, spacing = patch / stride, spacing * stride
        strides.append(stride.tolist())
        kernels.append(np.where(spacing < 2.01 * spacing.min(), 3, 1).tolist())
    blocks = [2 if folded or stage else 1 for stage in range(len(strides))]
    content = {
        "strides": strides,
        "kernels": kernels,
        "widths": (*widths, *widths[-1:] * MAX_STAGES)[: len(strides)],
        "blocks": blocks,
    }
    return Backbone.parse(content, "backbone")


def plan_attention(backbone: Backbone, patch: tuple[int, ...], budget: Budget) -> Pqan:
    affordable = sum(math.prod(grid) <= ROUNDING * budget.attention_tokens for grid in backbone.grids(patch))
    return Pqan(stages=min(max(affordable, 1), 3), width=budget.attention_width)


def _mpsht_values(net: Mpsht, pixels: int) -> tuple[float, float]:
    layers = net.layers + net.rounds
    stages = list(zip(net.stage_widths, net.stage_blocks, strict=True))
    values = pixels * net.stem_width + pixels / net.token_size**2 * net.token_width * 26 * layers
    values += sum(pixels / 4 ** (n + 2) * width * (5 * blocks + 2) for n, (width, blocks) in enumerate(stages))
    values += sum(
        pixels / 4 ** (3 - n) * w * (2 * net.decoder_convolutions + 6) for n, w in enumerate(net.decoder_widths)
    )
    return values, 12 * layers * net.token_width**2 + sum((2 if net.bottlenecks else 18) * b * w**2 for w, b in stages)


def training_gb(plan: Plan) -> float:
    """An upper estimate of the device memory that a training step takes under mixed precision."""
    voxels = math.prod(plan.patch)
    values, parameters = _mpsht_values(plan.mpsht, voxels) if plan.mpsht else (0.0, 0.0)
    if plan.backbone:
        positions = [math.prod(grid) for grid in plan.backbone.grids(plan.patch)]
        for count, width, blocks in zip(positions, plan.backbone.widths, plan.backbone.blocks, strict=True):
            values += count * width * (3 * blocks + 4)
            parameters += 3**plan.dims * width**2 * (blocks + 1)
        if plan.pqan:
            values += (
                40 * plan.pqan.stages * positions[-plan.pqan.stages] * max(plan.pqan.width, plan.backbone.widths[-1])
            )
            values += 8 * positions[-1] ** 2
            parameters += plan.pqan.stages * plan.pqan.width * (8 * plan.pqan.width + positions[-plan.pqan.stages])
    per_voxel = 22 * plan.labels.outputs + 24 * len(plan.channels) + 48  # logits, loss, and augmentation's grid
    workspace = 1.4  # the backward pass's own buffers, and the allocator's slack
    return (plan.training.batch * (2 * values + per_voxel * voxels) * workspace + 28 * parameters) / GIB + 0.5
