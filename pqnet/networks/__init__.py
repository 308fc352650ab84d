"""The table of networks. A network takes (batch, channels, *patch) and returns an `Output`."""

from collections.abc import Callable

import torch
from torch import nn

from pqnet.errors import UsageError
from pqnet.networks.blocks import Conv, Head
from pqnet.networks.mpsht import MpshtNet
from pqnet.networks.pqan import PqanNet
from pqnet.networks.unet import UNet
from pqnet.plans import Plan

NETWORKS: dict[str, Callable[[Plan, int], nn.Module]] = {
    "3d_pqan": PqanNet,
    "2d_mpsht": MpshtNet,
    "3d_unet": UNet,
    "2d_unet": UNet,
    "3d_cascade": PqanNet,
}


def check_configuration(name: str) -> None:
    if name not in NETWORKS:
        ours = {"3d_fullres": "3d_pqan", "3d_lowres": "3d_pqan", "2d": "2d_mpsht", "3d_cascade_fullres": "3d_cascade"}
        hint = f" In place of nnU-Net's {name}, use {ours[name]}." if name in ours else ""
        raise UsageError(f"there is no configuration '{name}'. Choose from {', '.join(NETWORKS)}.{hint}")


def build_network(plan: Plan, outputs: int | None = None) -> nn.Module:
    """A channels-last network with fresh weights, which depend on the plan's seed alone.

    It segments the plan's labels, unless `outputs` asks for that many plain maps.
    """
    check_configuration(plan.configuration)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(plan.training.seed)
        network = NETWORKS[plan.configuration](plan, outputs or plan.labels.outputs)
    for module in network.modules():
        if isinstance(module, Head) and outputs is None:
            module.expect_background(plan.labels.exclusive)
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in network.parameters():
        parameter.data = parameter.data.to(memory_format=layouts.get(parameter.ndim, torch.contiguous_format))
    return network


def for_prediction(network: nn.Module) -> nn.Module:
    """Turn `network` into its faster equal, which can no longer train."""
    for module in list(network.modules()):
        if isinstance(module, Conv):
            module.fuse()
    return network.eval().requires_grad_(False)
