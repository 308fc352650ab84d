"""Pictures of what a network does inside: PQAN's mask G, class heat maps, and MPSHT's sampling points."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from pqnet.inference.member import Member
from pqnet.io.overlays import BACKGROUND, class_colour, mark_sides, plain, show_plane
from pqnet.preprocessing.prepare import PreparedCase
from pqnet.volume import Volume

COLUMNS = 5


def _grid_of(titles: list[str]) -> tuple[Figure, list[Axes]]:
    columns = min(len(titles), COLUMNS)
    rows = math.ceil(len(titles) / columns)
    figure = Figure((3.2 * columns, 3.1 * rows), facecolor=BACKGROUND, layout="constrained")
    panels = [figure.add_subplot(rows, columns, n + 1) for n in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(plain(title), color="white", fontsize=11)
    return figure, panels


def _fullest_planes(member: Member, case: PreparedCase) -> list[tuple[int, np.ndarray]]:
    """For the mask G, if there is one, and for each class: the slice in which it is largest, and its map there."""
    plan = member.plan

    def maps(tiles: Tensor) -> Tensor:
        output = member.networks[0](tiles.view(*tiles.shape[:2], *plan.patch))
        found = plan.labels.probabilities(output.logits[0].transpose(0, 1)).transpose(0, 1)
        if output.structure is not None:
            found = torch.cat([F.interpolate(output.structure, plan.patch, mode="trilinear"), found], 1)
        return found.reshape(*found.shape[:2], *plan.tile)

    best: dict[int, tuple[float, int, np.ndarray]] = {}
    slabs = replace(member.window, forward=maps).slabs(case.image, case.fill, slice(0, case.placement.grid[1]))
    for z, planes in enumerate(planes for slab in slabs for planes in slab.cpu().unbind(1)):
        for n, size in enumerate(planes.sum((1, 2)).tolist()):
            if n not in best or size > best[n][0]:
                best[n] = size, z, planes[n].clone().numpy()
    return [(z, plane) for _, z, plane in best.values()]


def _sampling_points(member: Member, case: PreparedCase, z: int, heat: np.ndarray) -> Figure:
    """In one patch, around the class that `heat` shows."""
    patch = member.plan.patch
    centre = [np.average(np.arange(len(line)), weights=line + 1e-9) for line in (heat.sum(1), heat.sum(0))]
    padded = F.pad(case.image[:, z].float(), (patch[1] // 2,) * 2 + (patch[0] // 2,) * 2, value=case.fill[0])
    tile = padded[:, int(centre[0]) :, int(centre[1]) :][:, : patch[0], : patch[1]]
    points = member.networks[0](tile[None].to(member.device)).points[0].cpu().numpy()
    points = (points + 1) / 2 * patch[::-1] - 0.5
    figure, panels = _grid_of([f"sampling points, round {n + 1}" for n in range(len(points))])
    for n, axes in enumerate(panels):
        show_plane(axes, tile[0].numpy(), np.percentile(tile[0], [0.5, 99.5]).tolist())
        axes.plot(*points[: n + 1].transpose(2, 0, 1), color="#ffd866", linewidth=1)
        axes.scatter(points[n, :, 0], points[n, :, 1], s=12, color=class_colour(3), zorder=3)
    return figure


@torch.inference_mode()
def explain_scan(member: Member, scan: Volume) -> dict[str, Figure]:
    """Figures by name, from the member's first fold and on the network's own grid."""
    plan, case = member.plan, member.prepare(scan)
    planes, image = _fullest_planes(member, case), case.image[0].numpy()
    figure, panels = _grid_of(["structure mask G", *plan.labels.names][-len(planes) :])
    rows, columns = plan.preprocessing.spacing_mm[-2:]
    for axes, (z, heat) in zip(panels, planes, strict=True):
        plane = image[z].astype(np.float32)
        show_plane(axes, plane, np.percentile(plane, [0.5, 99.5]).tolist(), rows / columns)
        drawn = axes.imshow(
            heat, cmap="inferno", vmin=0, vmax=1, alpha=0.75 * np.sqrt(heat.clip(0, 1)), aspect=rows / columns
        )
        if scan.oriented and plan.dims == 3:
            mark_sides(axes, "RLAP")
    figure.colorbar(drawn, ax=panels, shrink=0.7).ax.tick_params(colors="white")
    figures = {"heat_maps": figure}
    if plan.mpsht:
        figures["sampling_points"] = _sampling_points(member, case, *max(planes, key=lambda found: found[1].sum()))
    return figures
