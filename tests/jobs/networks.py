"""A user's own network. Variables make it slow, heavy to save or faulty, and leave its arithmetic alone."""

import json
import os
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Mixer(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Conv2d(3, 24, 8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 24), nn.GELU()) for _ in range(2))
        self.head = nn.Linear(24, classes)
        self.register_buffer("ballast", torch.zeros(int(os.environ.get("VITRAIL_TEST_BALLAST", 1))))

    def forward(self, images):
        if self.training and torch.distributed.is_initialized():
            time.sleep(float(os.environ.get("VITRAIL_TEST_SLEEP", 0)))
            if os.environ.get("VITRAIL_TEST_FAULTY_RANK") == str(torch.distributed.get_rank()):
                raise ZeroDivisionError("a bug in the user's network")
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        for block in self.blocks:
            tokens = tokens + block(tokens)
        return self.head(tokens.mean(1))


class Hungry(Mixer):
    """On the last worker it runs out of memory in passes of more images than `room` has for each phase."""

    def __init__(self, classes):
        super().__init__(classes)
        self.room = json.loads(os.environ.get("VITRAIL_TEST_ROOM", "{}"))

    def forward(self, images):
        self.take_memory("forward" if self.training else "evaluation", len(images))
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        for block in self.blocks:
            tokens = tokens + block(tokens)
            if tokens.requires_grad:  # so that it fails in the middle of the backward pass
                tokens.register_hook(lambda gradient: self.take_memory("backward", len(gradient)))
        return self.head(tokens.mean(1))

    def take_memory(self, phase, images):
        callers = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
        is_at_work = "vitrail.model.training.step" in callers  # and not being tried out
        if is_at_work and dist.get_rank() == dist.get_world_size() - 1 and images > self.room.get(phase, images):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def hungry(classes, resolution):
    return Hungry(classes)


def paced_loss(logits, targets):
    """Cross-entropy, which takes as many seconds as the file VITRAIL_TEST_PACE says."""
    if pace := os.environ.get("VITRAIL_TEST_PACE"):
        time.sleep(float(Path(pace).read_text() or 0))
    return -(targets * logits.log_softmax(1)).sum(1)


def build(classes, resolution):
    return Mixer(classes)
