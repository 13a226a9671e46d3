"""A stage's networks and batches with made-up values, in one process: for counting a step's cost, and checking it."""

import dataclasses

import torch
from torch import Tensor, nn

from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.base import Tensors
from vitrail.model.objectives.context import Peers, StepContext
from vitrail.model.objectives.model import Model
from vitrail.model.training import lora
from vitrail.model.training.building import build_backbone, build_model, tune
from vitrail.model.training.parallel import fill
from vitrail.model.training.setup import Setup
from vitrail.pipeline.batch import VALUES
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS


def made_up_model(setup: Setup, device: torch.device) -> Model:
    """Return the stage's model in training mode, on the meta device, or with new weights on the CPU."""
    tuned = tune(
        build_backbone(setup.architecture, is_trained=True), dataclasses.replace(setup.tuning, train_batch_norm=False)
    )
    model = build_model(tuned, setup.objective, setup.sources, seed=0)
    if device.type != "meta":
        setup.objective.initialise(model.aux_modules, 0, None)
        for backbone in model.backbones():
            if next(backbone.parameters()).is_meta:
                fill(backbone.to_empty(device=device), initial_tensors(backbone.architecture, seed=0))
        fill(tuned, lora.initial_tensors(tuned.network, seed=0))
    else:
        _drop_values(model)
    return model.to(device).train()


def _drop_values(model: Model) -> None:
    """Put the parameters on the meta device. `Module.to` would make two of one that two layers share."""
    on_meta = {old: nn.Parameter(old.to("meta"), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, on_meta[old])


def made_up_batch(setup: Setup, images: int, device: torch.device) -> Tensors:
    """Return a batch of random images."""
    generator, batch = torch.Generator().manual_seed(0), {}
    for name, view in setup.spec.views.items():
        shape = (images, *view.shape[:-3], 3, *view.size)
        batch[name] = (
            torch.empty(shape, device=device) if device.type == "meta" else torch.randn(shape, generator=generator)
        )
    if tokenizer := setup.spec.tokenizer:
        tokens = torch.randint(2, (images, tokenizer.length), generator=generator, dtype=torch.int32).to(device)
        batch |= {TOKENS: tokens, TOKEN_MASK: tokens >= 0}
    if VALUES in setup.spec.fields:
        batch[VALUES] = torch.zeros(images, setup.architecture.classes, dtype=torch.float64, device=device)
    targets = torch.arange(images)[:, None] % max(1, setup.label_classes) == torch.arange(setup.label_classes)
    return batch | {"targets": targets.float().to(device), "weights": torch.ones(images, device=device)}


def made_up_context(
    setup: Setup, images: int, batch_size: int, device: torch.device, peers: Peers | None
) -> StepContext:
    """Return the context of the first of two steps, for a worker that has the batch's first images."""
    rows = range(images)
    return StepContext(0, 1, 2, batch_size, rows, rows, device, setup.loss_fn.losses, peers)


class LikePeers:
    """Stands in for the other workers in one process, as if their images were this worker's again."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size

    def all_gather(self, rows: Tensor) -> Tensor:
        """Return this worker's rows, repeated until they fill the global batch."""
        return rows[torch.arange(self._batch_size, device=rows.device) % len(rows)]

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the values as they are."""
        return values
