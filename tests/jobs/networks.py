"""A user's own network. Variables make it slow, heavy to save or faulty, and leave its arithmetic alone."""

import os
import time
from pathlib import Path

import torch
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


def paced_loss(logits, targets):
    """Cross-entropy, which takes as many seconds as the file VITRAIL_TEST_PACE says."""
    if pace := os.environ.get("VITRAIL_TEST_PACE"):
        time.sleep(float(Path(pace).read_text() or 0))
    return -(targets * logits.log_softmax(1)).sum(1)


def build(classes, resolution):
    return Mixer(classes)
