"""An MAE step against transformers', and a step on half the patches against one on all.

python -m benchmarks.objectives [--quick]

Each is timed in this process's CPU time, on one thread, so that other work on the machine counts for little.
"""

import argparse
import itertools
import time

import torch

from benchmarks.compare import Row, alternate, publish
from benchmarks.step import OPTIMIZATION, our_step, random_batch
from tests.jobs.local import alone
from vitrail.model.families import describe
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.objectives.mae.objective import Mae
from vitrail.model.training.building import build_backbone, build_model
from vitrail.model.training.parallel import fill, parallelize
from vitrail.model.training.settings import Execution
from vitrail.model.training.step import Learner


def learner_of(objective, a, count, world):
    model = build_model(build_backbone(a), objective, {}, seed=0)
    objective.initialise(model.aux_modules, 0, None)
    replica = parallelize(model, Execution(), world)
    fill(replica.backbone, initial_tensors(a, 0))
    return Learner(replica, OPTIMIZATION, ClassificationLoss(), count, objective)


def our_mae_step(a, count, world):
    learner, steps = learner_of(Mae().update_from_config(None, {}), a, count, world), itertools.count(1)
    batch = {"image": random_batch(a, count, "cpu")[0], "weights": torch.ones(count)}
    return lambda: learner.step(next(steps), batch)


def transformers_step(a, count):
    """With the same fused AdamW and clipping, and the same attention kernel."""
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    sizes = {"num_hidden_layers": a.depth, "num_attention_heads": a.heads, "intermediate_size": a.mlp}
    network = ViTMAEForPreTraining(ViTMAEConfig(hidden_size=a.width, norm_pix_loss=True, **sizes))
    assert network.config._attn_implementation == "sdpa"
    optimizer = torch.optim.AdamW(network.parameters(), OPTIMIZATION.lr, weight_decay=0.1, fused=True)
    images, _ = random_batch(a, count, "cpu")

    def step():
        network(images).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), OPTIMIZATION.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def race(ours, theirs, count, rounds):
    def rate(step):
        started = time.process_time()
        step()
        return count / (time.process_time() - started)

    ours(), theirs()
    return alternate({"ours": lambda: rate(ours), "theirs": lambda: rate(theirs)}, rounds).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    few, many, rounds = (2, 2, 1) if parser.parse_args().quick else (4, 16, 3)
    torch.set_num_threads(1)
    with alone() as world:
        a = describe("ViT-B/16", classes=0)
        mae = race(our_mae_step(a, few, world), transformers_step(a, few), few, rounds)
        steps = (our_step(describe("ViT-S/16", patch_dropout=share), many, world) for share in (0.5, 0))
        half = race(*steps, many, rounds)
    rows = [
        Row(f"ViT-B/16 MAE step, {few} images, one core", "transformers", *mae, "images/s", 1),
        Row(f"ViT-S/16 step on half the patches, {many} images, one core", "Ours on all", *half, "images/s", 1.7),
    ]
    publish("objectives", rows)


if __name__ == "__main__":
    main()
