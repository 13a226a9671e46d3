"""A frozen network in two halves: images to features, which can be kept, and the head, which may be trained."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vitrail.model.training.parallel import Replica
from vitrail.model.training.step import infer


@torch.no_grad()
def head_logits(replica: Replica, features: Tensor) -> Tensor:
    """Return the head's logits for these features, in fp32. Every worker must call this."""
    with replica.autocast():
        logits: Tensor = replica.model(replica.backbone.head, features)
    return logits.float()


@dataclass(frozen=True)
class Specimen:
    """The features of one fixed image. They tell a network from another, whatever made the difference."""

    features: Tensor  # [width], on the CPU
    tolerance: float  # relative, for rounding

    def matches(self, other: Tensor) -> bool:
        if other.shape != self.features.shape:
            return False
        return bool((other.float().cpu() - self.features).norm() <= self.tolerance * self.features.norm())


def examine(replica: Replica, trains_head: bool) -> tuple[Specimen, str | None]:
    """Two small passes. Returns why features cannot stand for images, if they cannot. Every worker must call this."""
    backbone, device = replica.backbone, replica.world.device
    side, is_gpu = backbone.architecture.resolution, device.type == "cuda"
    images = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    tolerance = 5e-2 if replica.execution.uses_bf16(is_gpu) else 1e-2 if is_gpu else 1e-4  # cuDNN may use TF32
    buffers = [(live, live.clone()) for live in backbone.buffers()]
    generators = _generator_states(device)
    with torch.compiler.set_stance("force_eager"):
        specimen = Specimen(infer(replica, images[:2])[0][1].cpu(), tolerance)
        again = _given_to_head(replica, images[1:]) if trains_head else infer(replica, images[1:])[0]
    is_changed = not all(torch.equal(live, before) for live, before in buffers)
    for live, before in buffers if is_changed else ():
        live.copy_(before)
    if again is None:
        return specimen, "the network's logits are not one linear layer on its features"
    if is_changed or generators != _generator_states(device) or not specimen.matches(again[0]):
        return specimen, "the network's features depend on more than the image"
    return specimen, None


def _given_to_head(replica: Replica, images: Tensor) -> Tensor | None:
    """The head's input in a training pass, if the head is a linear layer that is used once and has the last word."""
    head, seen, marks = replica.backbone.head, list[Tensor](), list[Tensor]()
    if type(head) is not nn.Linear:
        return None

    def mark(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:  # a new head gives zeros, which would hide a scale
        seen.append(inputs[0])
        marks.append(torch.linspace(-9, 9, output.numel(), device=output.device).to(output).view_as(output))
        return marks[-1].clone()

    replica.module.train()
    with head.register_forward_hook(mark), torch.enable_grad(), replica.autocast():
        logits = replica.model(replica.backbone, images)
    is_plain = len(seen) == 1 and seen[0].ndim == 2 and not seen[0].requires_grad and not head._forward_pre_hooks
    return seen[0] if is_plain and torch.equal(logits.float(), marks[0].float()) and not logits.requires_grad else None


def _generator_states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [each.numpy().tobytes() for each in states]
