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
        """Return whether `other`, [width], equals these features within the tolerance."""
        if other.shape != self.features.shape:
            return False
        return bool((other.float().cpu() - self.features).norm() <= self.tolerance * self.features.norm())


def examine(replica: Replica, trains_head: bool) -> tuple[Specimen, str | None]:
    """Run two small passes, and return the network's specimen with the reason, if any, not to cache its features.

    Every worker must call this.
    """
    backbone, device = replica.backbone, replica.world.device
    size, is_gpu = backbone.architecture.size, device.type == "cuda"
    images = torch.randn(3, 3, *size, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    if replica.execution.uses_bf16(is_gpu):
        tolerance = 5e-2
    elif is_gpu:
        tolerance = 1e-2  # cuDNN may use TF32
    else:
        tolerance = 1e-4
    buffers = [(live, live.clone()) for live in backbone.buffers()]
    generators = _generator_states(device)
    with torch.compiler.set_stance("force_eager"):
        # The middle image goes through twice: in another place, and beside another image.
        features, _ = infer(replica, images[:2])
        specimen = Specimen(features[1].cpu(), tolerance)
        again = _head_input(replica, images[1:]) if trains_head else infer(replica, images[1:])[0]
    is_changed = not all(torch.equal(live, before) for live, before in buffers)
    if is_changed:
        for live, before in buffers:
            live.copy_(before)
    if again is None:
        return specimen, "the network's logits are not one linear layer on its features"
    if is_changed or generators != _generator_states(device) or not specimen.matches(again[0]):
        return specimen, "the network's features depend on more than the image"
    return specimen, None


def _head_input(replica: Replica, images: Tensor) -> Tensor | None:
    """Return the head's input in a training pass, or None unless the logits are one linear layer on it."""
    head = replica.backbone.head
    head_inputs: list[Tensor] = []  # the head's input at each call
    marks: list[Tensor] = []  # the values put in place of its output, to show whether anything changes them later
    if type(head) is not nn.Linear:
        return None

    def mark(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:  # a new head gives zeros, which would hide a scale
        head_inputs.append(inputs[0])
        marks.append(torch.linspace(-9, 9, output.numel(), device=output.device).to(output).view_as(output))
        return marks[-1].clone()

    replica.module.train()
    with head.register_forward_hook(mark), torch.enable_grad(), replica.autocast():
        logits = replica.model(replica.backbone, images)
    is_plain = (
        len(head_inputs) == 1
        and head_inputs[0].ndim == 2
        and not head_inputs[0].requires_grad
        and not head._forward_pre_hooks
    )
    if is_plain and torch.equal(logits.float(), marks[0].float()) and not logits.requires_grad:
        return head_inputs[0]
    return None


def _generator_states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return [state.numpy().tobytes() for state in states]
