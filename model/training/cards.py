"""Checks an NVIDIA GPU's abilities by its compute capability. This needs no torch, so the driver can ask too."""

import re
from collections.abc import Sequence

Capability = tuple[int, int]  # (9, 0) for an H100

NATIVE_BF16: Capability = (8, 0)  # older cards emulate it, and attention then keeps its whole matrix of scores
OLDEST_FOR_TRITON: Capability = (7, 0)


def has_kernels_for(capability: Capability, architectures: Sequence[str]) -> bool:
    """Return whether a build of torch can run on a card. `architectures` is its `torch.cuda.get_arch_list()`.

    A binary (`sm_86`) runs on later cards of the same major version, and PTX (`compute_86`) on all later cards.
    With the suffix `a`, either runs on that very version alone.
    """
    for name in architectures:
        parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name)
        if not parts:
            return True  # not a build for NVIDIA's cards
        kind, built_for, suffix = parts[1], (int(parts[2]), int(parts[3])), parts[4]
        if suffix == "a":
            runs = capability == built_for
        elif kind == "sm" or suffix == "f":
            runs = capability >= built_for and capability[0] == built_for[0]
        else:
            runs = capability >= built_for
        if runs:
            return True
    return not architectures  # a build that does not say is given the benefit of the doubt


def explain_missing_kernels(card: str, capability: Capability, torch_version: str, architectures: Sequence[str]) -> str:
    """Return the message for a card that `has_kernels_for` refuses, with the remedy."""
    build = "CUDA 12.6, the last with kernels for it" if capability < (7, 5) else "a newer CUDA"
    return (
        f"torch {torch_version} has no kernels for the {card} (compute capability {capability[0]}.{capability[1]}): "
        f"it is built for {', '.join(architectures)}. Install torch's build for {build}, or choose other cards with "
        "resources.accelerator or CUDA_VISIBLE_DEVICES."
    )
