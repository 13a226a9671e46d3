"""The network interface that torch's collectives use."""

import os

import psutil


def choose_interface(address: str | None) -> None:
    """Point Gloo at the interface with this node's `address`, or with None point Gloo and NCCL at loopback.

    The user's own choice stays. Gloo goes by the host's name, which in a container often leads to loopback. Ray's
    address is known to work.
    """
    for interface, bound in psutil.net_if_addrs().items():
        if any(binding.address == (address or "127.0.0.1") for binding in bound):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if not address:  # left to itself, NCCL listens on a real interface even for one GPU
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
