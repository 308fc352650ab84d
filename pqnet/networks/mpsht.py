"""MPSHT, the multiple progressive sampling hybrid Transformer, for 2D images."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pqnet.errors import PqnetError
from pqnet.networks.blocks import Conv, Head, Output, attend, feature_map
from pqnet.plans import Mpsht, Plan

MAX_OFFSET = 0.5  # cells a round: the decoder takes each token for the one of its own cell


class ResNetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            inner = max(1, outputs // 4)
            first = [Conv(inputs, inner, (1, 1)), Conv(inner, inner, (3, 3), stride)]
            self.path = nn.Sequential(*first, Conv(inner, outputs, (1, 1), linear=True))
        else:
            self.path = nn.Sequential(
                Conv(inputs, outputs, (3, 3), stride), Conv(outputs, outputs, (3, 3), linear=True)
            )
        reshaped = stride > 1 or inputs != outputs
        self.shortcut = Conv(inputs, outputs, (1, 1), linear=True) if reshaped else nn.Identity()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # Not a strided 1 x 1 convolution: with few channels, oneDNN's gradient of one overruns its buffer.
        return F.relu(self.path(x) + self.shortcut(x[..., :: self.stride, :: self.stride]), inplace=True)


class TransformerLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(attend(*self.qkv(self.attention_norm(x)).chunk(3, -1)))
        mixed: Tensor = self.contract(F.gelu(self.expand(self.mlp_norm(x))))
        return x + mixed


class ProgressiveSampling(nn.Module):
    """Tokens are read from the feature map at points that each round moves."""

    start: Tensor
    reach: Tensor

    def __init__(self, settings: Mpsht, grid: tuple[int, ...]) -> None:
        super().__init__()
        centres = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n * 2 - 1 for n in grid))
        self.register_buffer("start", centres.flip(-1), persistent=False)  # row order; grid_sample wants x first
        self.register_buffer("reach", MAX_OFFSET * 2 / torch.tensor(grid[::-1]), persistent=False)
        self.position = nn.Linear(2, settings.token_width)
        self.rounds = nn.ModuleList(TransformerLayer(settings.token_width) for _ in range(settings.rounds))
        moves = settings.rounds - 1 if settings.progressive_sampling else 0
        self.offsets = nn.ModuleList(nn.Linear(settings.token_width, 2, bias=False) for _ in range(moves))
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        features = features.float()
        points, visited = self.start.expand(features.shape[0], -1, -1), []
        sequence = features.new_zeros(())
        for n, layer in enumerate(self.rounds):
            visited.append(points)
            sampled = F.grid_sample(features, points[:, None], padding_mode="border", align_corners=False)
            sequence = layer(sampled[:, :, 0].mT + self.position(points.detach()) + sequence)
            if n < len(self.offsets):
                move = self.offsets[n](F.layer_norm(sequence, sequence.shape[-1:])).float()
                # Dividing by the width's root keeps early steps of the optimiser from saturating the bound.
                points = points + (move / sequence.shape[-1] ** 0.5).tanh() * self.reach
        return sequence, torch.stack(visited, 1)


class MpshtNet(nn.Module):
    def __init__(self, plan: Plan, outputs: int) -> None:
        super().__init__()
        if plan.mpsht is None:
            raise PqnetError(f"the plan of {plan.configuration} has no mpsht section. Plan it again with --replan.")
        settings = plan.mpsht
        widths = (settings.stem_width, *settings.stage_widths)
        self.stem = Conv(len(plan.channels), widths[0], (7, 7), 2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                ResNetBlock(widths[n], widths[n + 1], 2 if n else 1, settings.bottlenecks),
                *(ResNetBlock(widths[n + 1], widths[n + 1], 1, settings.bottlenecks) for _ in range(blocks - 1)),
            )
            for n, blocks in enumerate(settings.stage_blocks)
        )
        self.grid = tuple(n // settings.token_size for n in plan.patch)
        self.embed = nn.Conv2d(widths[-1], settings.token_width, 1)
        self.sampling = ProgressiveSampling(settings, self.grid)
        self.class_token = nn.Parameter(torch.zeros(1, 1, settings.token_width))
        self.transformer = nn.Sequential(*(TransformerLayer(settings.token_width) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(settings.token_width, eps=1e-6)

        self.joins: list[Literal["add", "append", None]] = []  # how each block takes its skip
        self.reduce = nn.ModuleList()
        self.decoder = nn.ModuleList()
        inputs = settings.token_width
        for n, width in enumerate(settings.decoder_widths):
            # Narrowing before upsampling, not after, quarters the cost of the wide convolution.
            self.reduce.append(Conv(inputs, width, (1, 1)))
            skip = widths[2 - n] if n < settings.skips else 0
            added = settings.additive_skips and skip == width
            self.joins.append("add" if added else "append" if skip else None)
            more = (Conv(width, width, (3, 3)) for _ in range(settings.decoder_convolutions - 1))
            self.decoder.append(nn.Sequential(Conv(width if added else width + skip, width, (3, 3)), *more))
            inputs = width
        self.heads = nn.ModuleList([Head(inputs, outputs, (1, 1) if len(self.decoder) == 4 else (2, 2))])

    def encode(self, x: Tensor) -> list[Tensor]:
        """Maps at 1/2, 1/4, 1/8 and 1/16 of the image."""
        maps = [self.stem(x).contiguous(memory_format=torch.channels_last)]
        x = F.max_pool2d(maps[0], 3, 2, 1)
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps

    def forward(self, x: Tensor) -> Output:
        maps = self.encode(x)
        sequence, points = self.sampling(self.embed(maps[-1]))
        sequence = torch.cat([self.class_token.expand(x.shape[0], -1, -1), sequence], 1)
        y = feature_map(self.norm(self.transformer(sequence)[:, 1:]), self.grid)
        for skip, join, reduce, block in zip([*maps[2::-1], x], self.joins, self.reduce, self.decoder, strict=False):
            y = F.interpolate(reduce(y), skip.shape[2:], mode="bilinear")
            if join:
                y = y.to(skip.dtype)
                y = y + skip if join == "add" else torch.cat([y, skip], 1)
            y = block(y)
        return Output([self.heads[0](y)], points=points)
