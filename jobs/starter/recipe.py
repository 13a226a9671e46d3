"""The weights, the resolution and the length of a first job: as much as this machine does while its user waits."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from vitrail.cluster.cores import usable_cores
from vitrail.errors import UserError
from vitrail.jobs.stages.optimizer import OptimizerSettings
from vitrail.model.cost import inference_cost
from vitrail.model.families import retarget, sizes
from vitrail.model.families.architecture import Architecture
from vitrail.model.training.settings import Optimization
from vitrail.pipeline.decoding.crop import Resolution

GPU_WEIGHTS = "hf://facebook/dinov2-small"
CPU_WEIGHTS = "hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"

_CORE_FLOPS, _GPU_FLOPS = 35e9, 20e12  # sustained in training: a server's core in fp32, and a modest card in bf16
_SECONDS = 420
_RESOLUTIONS = 224, 192, 160, 128  # public weights do badly on fewer patches than this, however small the images
_ENOUGH_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 4, 30, 200


@dataclass(frozen=True)
class LocalMachine:
    """The cores and GPUs that a starter job is sized for."""

    cores: int
    gpus: int

    @classmethod
    def here(cls) -> "LocalMachine":
        """Return the machine that this process runs on."""
        import torch

        return cls(usable_cores(), torch.cuda.device_count())

    @property
    def flops(self) -> float:
        """The FLOP/s that training can sustain on it, roughly."""
        if self.gpus:
            return self.gpus * _GPU_FLOPS
        return min(self.cores, 8) * _CORE_FLOPS  # a small batch cannot use more cores


@dataclass(frozen=True)
class Recipe:
    """The settings that are chosen for a starter job, and how long it should take."""

    resolution: Resolution
    batch_size: int
    epochs: int
    optimization: Optimization  # the default
    minutes: int  # a rough guess


def recipe(network: Architecture, classes: int, samples: int, side: int | None, machine: LocalMachine) -> Recipe:
    """Return what the machine has time for. `side` is the short side of a typical image, if that is known."""
    batch_size = min(32 * max(1, 2 * machine.gpus), max(2, samples))
    enough_images = max(_ENOUGH_EPOCHS * samples, _ENOUGH_STEPS * batch_size)
    for sized in allowed_sizes(network, classes, side):  # the largest that there is time for, or else the smallest
        cost = inference_cost(sized)
        images_per_second = machine.flops / (6 * cost.macs)
        if images_per_second * _SECONDS >= enough_images:
            break
    fewest_epochs = math.ceil(_ENOUGH_STEPS * batch_size / samples / 2)
    epochs = max(fewest_epochs, min(_MOST_EPOCHS, round(images_per_second * _SECONDS / samples)))
    optimization = OptimizerSettings().resolved("finetune", cost.parameters)
    return Recipe(
        sized.resolution, batch_size, epochs, optimization, math.ceil(epochs * samples / images_per_second / 60)
    )


def allowed_sizes(network: Architecture, classes: int, side: int | None) -> Iterator[Architecture]:
    """Yield the network at each resolution that it allows, largest first, or at its own if it allows no other."""
    own_side = network.resolution if isinstance(network.resolution, int) else 0  # other shapes stay as they are
    largest, allowed = min(own_side, max(side or math.inf, _RESOLUTIONS[-1])), False
    for resolution in (size for size in _RESOLUTIONS if size <= largest):
        by_14 = 14 * round(resolution / 14)  # patches have 14, 16 or 32 pixels
        has_14px_patches = network.args.get("vision_config", network.args).get("patch_size") == 14
        candidates = [by_14] if has_14px_patches or by_14 == resolution else [resolution, by_14]
        for candidate in candidates:
            with suppress(UserError):
                sized = retarget(network, resolution=candidate, classes=classes)
                sizes(sized)  # which refuses a size that a library's network cannot take
                yield sized
                allowed = True
                break
    if not allowed:
        yield retarget(network, resolution=network.resolution, classes=classes)
