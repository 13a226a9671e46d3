"""How Ray Train's workers find each other."""

import socket
import tempfile
import uuid

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from vitrail.cluster.interfaces import choose_interface
from vitrail.jobs.worker.devices import check_card
from vitrail.model.training.distributed import Distributed


def join_world(gpu: bool) -> Distributed:
    """Start torch's process groups. Workers on one node meet through a file, which opens no port to the world."""
    context = ray.train.get_context()
    rank, size, node_size = context.get_world_rank(), context.get_world_size(), context.get_local_world_size()
    address = ray.util.get_node_ip_address()
    choose_interface(None if node_size == size else address)
    store: dist.Store
    if size == 1:
        store = dist.HashStore()
    elif node_size == size:
        store = dist.FileStore(broadcast_from_rank_zero(f"{tempfile.gettempdir()}/vitrail-{uuid.uuid4().hex}"), size)
    elif rank == 0:
        listener = socket.create_server((address, 0), backlog=size)
        _, port = broadcast_from_rank_zero((address, listener.getsockname()[1]))
        store = dist.TCPStore(address, port, size, is_master=True, master_listen_fd=listener.detach())
    else:
        address, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(address, port, size)
    device = torch.device("cpu")
    if gpu:
        from ray.train.torch import get_device

        device = get_device()
        check_card(device)  # its node may have come up since the driver checked
    return Distributed.join(store, rank, size, device, node_size=node_size)
