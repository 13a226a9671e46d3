"""DINO at a pace that leaves time for faults between its checkpoints."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from vitrail.model.objectives.dino.objective import Dino, HeadSizes

SMALL_HEAD = HeadSizes(width=64, bottleneck=16)


@dataclass(frozen=True, kw_only=True)
class PacedDino(Dino):
    """Its step takes as many seconds as the file VITRAIL_TEST_PACE says, with `-dino` after that name."""

    head: HeadSizes = SMALL_HEAD

    def after_step(self, model, context):
        if pace := os.environ.get("VITRAIL_TEST_PACE"):
            time.sleep(float(Path(f"{pace}-dino").read_text() or 0))
        super().after_step(model, context)
