"""PQAN, the progressive query aggregation network. Equation numbers are the paper's."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pqnet.errors import PqnetError
from pqnet.networks.blocks import attend, feature_map, head_width, tokens
from pqnet.networks.unet import UNet
from pqnet.plans import Plan, Pqan

INITIAL_GAIN = 0.1
SIMILARITY_WIDTH = 64

Grid = tuple[int, ...]


def sobel(x: Tensor) -> Tensor:
    """In-plane Sobel responses of (..., y, x, channels) with zero padding: along x, then along y, side by side."""
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))
    responses = []
    for along, across in ((-2, -3), (-3, -2)):
        step = padded.narrow(along, 2, x.shape[along]) - padded.narrow(along, 0, x.shape[along])
        first, middle, last = (step.narrow(across, shift, x.shape[across]) for shift in range(3))
        responses.append((first + last).add(middle, alpha=2))
    return torch.cat(responses, -1) / 8


def position_code(grid: Grid, finest: Grid, width: int) -> Tensor:
    """(positions, width): waves over the patch, the same for every head and stage.

    Added to queries and keys, it makes attention start out local, also between grids of different sizes.
    """
    per_head = head_width(width)
    centres = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in grid))
    waves = per_head // (2 * len(grid))
    frequencies = torch.stack([torch.linspace(1, max(1, 0.75 * n), waves) for n in finest]) * math.pi
    phases = (centres[:, :, None] * frequencies).flatten(1)
    code = torch.cat([phases.sin(), phases.cos()], 1) * 1.5
    return F.pad(code, (0, per_head - code.shape[1])).repeat(1, width // per_head)


class TextureAttention(nn.Module):
    """Equations 1 and 2: edges ask, features answer."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.query = nn.Linear(2 * channels, width)
        self.key_value = nn.Linear(channels, 2 * width, bias=False)
        self.out = nn.Linear(width, channels)
        self.gain = nn.Parameter(torch.full((channels,), INITIAL_GAIN))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x.movedim(1, -1)).to(x.dtype)
        key, value = self.key_value(normed.flatten(1, -2)).chunk(2, -1)
        texture = self.out(attend(self.query(sobel(normed).flatten(1, -2)), key, value)) * self.gain
        return x + feature_map(texture.to(x.dtype), x.shape[2:])


class StructuralFeatures(nn.Module):
    """Equation 3: each position is described by its row and its column of the similarity matrix."""

    def __init__(self, channels: int, positions: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels, 2 * SIMILARITY_WIDTH)
        self.reduce = nn.Linear(2 * positions, width)

    def forward(self, features: Tensor) -> Tensor:
        left, right = self.project(features).chunk(2, -1)
        similarity = left @ right.mT / math.sqrt(SIMILARITY_WIDTH)
        reduced: Tensor = self.reduce(torch.cat([similarity, similarity.mT], -1))
        return reduced


class CrossAttention(nn.Module):
    """Equations 6 and 7: queries gather from a feature map. Both sides carry position codes."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_value = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 2 * width, bias=False))
        self.out = nn.Linear(width, width)

    def forward(self, queries: Tensor, query_code: Tensor, features: Tensor, feature_code: Tensor) -> Tensor:
        key, value = self.key_value(features).chunk(2, -1)
        gathered: Tensor = self.out(attend(self.query(queries) + query_code, key + feature_code, value))
        return queries + gathered


class BackwardAttention(nn.Module):
    """Equations 4 and 5: the structural query reads the decoder's map, and the result returns to its positions."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_value = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 2 * width, bias=False))

    def forward(self, queries: Tensor, query_code: Tensor, features: Tensor, feature_code: Tensor) -> Tensor:
        key, value = self.key_value(features).chunk(2, -1)
        query, key = self.query(queries) + query_code, key + feature_code
        return attend(key, query, attend(query, key, value))


def repeat_to(sequence: Tensor, grid: Grid, finer: Grid) -> Tensor:
    return tokens(F.interpolate(feature_map(sequence, grid), finer, mode="nearest"))


class AggregationStage(nn.Module):
    """One step of progressive aggregation: equation 8, then 6 and 7."""

    code: Tensor

    def __init__(self, settings: Pqan, grid: Grid, finest: Grid, channels: int, decoder_channels: int) -> None:
        super().__init__()
        width, attends = settings.width, settings.cross_stage_attention
        self.grid = grid
        self.register_buffer("code", position_code(grid, finest, width), persistent=False)
        self.content_queries = nn.Parameter(torch.randn(math.prod(grid), width) * 0.02) if settings.queries else None
        self.project = None if settings.queries and attends else nn.Linear(channels, width)
        self.select = CrossAttention(decoder_channels, width) if attends else None
        self.aggregate = CrossAttention(channels, width) if attends else None

    def forward(self, previous: Tensor | None, encoded: Tensor, decoded: Tensor, decoded_code: Tensor) -> Tensor:
        """`previous` is the coarser stage's result. It and the return value are feature maps; the rest are tokens."""
        queries = encoded.new_zeros(encoded.shape[0], 1, 1)
        if self.content_queries is not None:
            queries = queries + self.content_queries
        if self.project is not None:
            queries = queries + self.project(encoded)
        if previous is not None:
            own = [slice(None, None, n // m) for n, m in zip(self.grid, previous.shape[2:], strict=True)]
            merged = queries.unflatten(1, self.grid).clone()
            merged[:, *own] = previous.movedim(1, -1).to(merged.dtype)
            queries = merged.flatten(1, -2)
        if self.select is not None and self.aggregate is not None:
            queries = self.select(queries, self.code, decoded, decoded_code)
            queries = self.aggregate(queries, self.code, encoded, self.code)
        return feature_map(queries, self.grid)


class QueryBlock(nn.Module):
    """Both kinds of query, applied to the decoder's map at the finest attention stage."""

    coarse_code: Tensor
    fine_code: Tensor

    def __init__(self, settings: Pqan, grids: Sequence[Grid], channels: Sequence[int]) -> None:
        """`grids` and `channels` are those of the attention stages, coarsest first."""
        super().__init__()
        width, self.coarse, self.fine = settings.width, grids[0], grids[-1]
        self.register_buffer("coarse_code", position_code(self.coarse, self.fine, width), persistent=False)
        self.register_buffer("fine_code", position_code(self.fine, self.fine, width), persistent=False)
        self.structure = (
            StructuralFeatures(channels[0], math.prod(self.coarse), width)
            if settings.queries
            else nn.Linear(channels[0], width)
        )
        self.backward_attention = BackwardAttention(channels[-1], width) if settings.cross_stage_attention else None
        self.mask = nn.Linear(width + channels[-1], 1)
        first = 0 if settings.progressive_aggregation else len(grids) - 1
        self.stages = nn.ModuleList(
            AggregationStage(settings, grids[n], self.fine, channels[n], channels[-1]) for n in range(first, len(grids))
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, channels[-1]))
        self.gain = nn.Parameter(torch.full((channels[-1],), INITIAL_GAIN))

    def forward(self, x: Tensor, encoded: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        decoded = tokens(x)
        structural = self.structure(tokens(encoded[0]))
        if self.backward_attention is None:
            carried = repeat_to(structural, self.coarse, self.fine)
        else:
            carried = self.backward_attention(structural, self.coarse_code, decoded, self.fine_code)
        mask = self.mask(torch.cat([carried, decoded], -1)).float().sigmoid()
        content = None
        for stage, features in zip(self.stages, encoded[-len(self.stages) :], strict=True):
            content = stage(content, tokens(features), decoded, self.fine_code)
        assert content is not None
        gated = (decoded + self.out(tokens(content)) * self.gain) * (0.5 + mask)
        return feature_map(gated.to(x.dtype), self.fine), feature_map(mask, self.fine)


class PqanNet(UNet):
    def __init__(self, plan: Plan, outputs: int) -> None:
        super().__init__(plan, outputs)
        if plan.pqan is None or plan.backbone is None:
            raise PqnetError(f"the plan of {plan.configuration} has no pqan section. Plan it again with --replan.")
        widths, grids = plan.backbone.widths, plan.backbone.grids(plan.patch)
        self.attended = list(reversed(range(len(widths))))[: plan.pqan.stages]
        textured, width = self.attended if plan.pqan.texture_attention else [], min(plan.pqan.width, 128)
        self.encoder_texture = nn.ModuleDict({str(n): TextureAttention(widths[n], width) for n in textured})
        self.decoder_texture = nn.ModuleDict({str(n): TextureAttention(widths[n], width) for n in textured[1:]})
        self.queries = QueryBlock(plan.pqan, [grids[n] for n in self.attended], [widths[n] for n in self.attended])

    def after_encoder(self, stage: int, x: Tensor) -> Tensor:
        return self.encoder_texture[str(stage)](x) if str(stage) in self.encoder_texture else x

    def after_decoder(self, stage: int, x: Tensor, encoded: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        if str(stage) in self.decoder_texture:
            x = self.decoder_texture[str(stage)](x)
        if stage != self.attended[-1]:
            return x, None
        x, mask = self.queries(x, [encoded[n] for n in self.attended])
        return x, mask
