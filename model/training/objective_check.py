"""Trying a user's objective on a few made-up images, so that its mistakes show before any worker starts."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from vitrail.errors import UserError
from vitrail.model.families.backbone import BATCH_NORMS
from vitrail.model.objectives.base import Tensors
from vitrail.model.objectives.context import StepContext
from vitrail.model.objectives.model import Model
from vitrail.model.training.passes import take
from vitrail.model.training.rehearsal import made_up_batch, made_up_context, made_up_model
from vitrail.model.training.setup import Setup

IMAGES, SECOND_WORKER = 4, range(2, 4)
_RESERVED = ("loss", "lr", "grad_norm")  # names under `train/`
_checked: dict[str, "Findings"] = {}


@dataclass(frozen=True)
class Findings:
    """The facts about an objective that only running it shows."""

    has_batch_norm: bool  # in its own modules, so that a worker's images must go through in one pass


def check_objective(setup: Setup) -> Findings:
    """Run a step as one worker and as the second of two, and raise UserError unless both give the same losses."""
    key = setup.cache_key()
    if key not in _checked:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            _checked[key] = _check(setup)
    return _checked[key]


def _check(setup: Setup) -> Findings:
    objective, cpu = setup.objective, torch.device("cpu")
    with _blaming(objective.name, "build"):
        model = made_up_model(setup, cpu)
    norms = [module for module in model.aux_modules.modules() if isinstance(module, BATCH_NORMS)]
    for norm in norms:  # the workers give these the global batch's statistics, which one process cannot imitate
        norm.eval()
    batch, peers = made_up_batch(setup, IMAGES, cpu), _Recording()
    context = made_up_context(setup, IMAGES, IMAGES, cpu, None)
    loss_peers = peers if objective.coupled else None
    with torch.enable_grad():
        outputs = _forward(setup, model, batch, context)
        losses = _loss(setup, model, batch | outputs, context.for_rows(range(IMAGES), loss_peers))
    if not losses.requires_grad:
        raise UserError(f"The loss of {objective.name} has no gradient. Compute it from what `forward` returns.")
    depends = f"The result of {objective.name} would depend on the number of workers"
    with torch.no_grad():
        half, half_context = take(batch, SECOND_WORKER), context.for_rows(SECOND_WORKER)
        half_outputs = _forward(setup, model, half, half_context)
        for name, expected in take(outputs, SECOND_WORKER).items():
            if not _is_close(half_outputs.get(name), expected):
                raise UserError(
                    f"{depends}: `{name}` of an image changes with the other images in its pass. In `forward`, keep "
                    "each image's views together, as `flatten(0, 1)` does, and draw only with `context.uniform`."
                )
        peers.replay()
        half_losses = _loss(setup, model, half | half_outputs, context.for_rows(SECOND_WORKER, loss_peers))
        if not _is_close(half_losses, losses[SECOND_WORKER.start :]):
            raise UserError(
                f"{depends}: an image's loss is random, or changes with the worker's other images. To compare images, "
                "set `coupled = True`, take them from `context.all_gather`, and find one's own by `context.slots`."
            )
        with _blaming(objective.name, "after_step"):
            objective.after_step(model, context.for_rows(range(IMAGES), _Recording()))
    return Findings(bool(norms))


def _forward(setup: Setup, model: Model, batch: Tensors, context: StepContext) -> Tensors:
    objective, images = setup.objective, len(batch["weights"])
    with _blaming(objective.name, "forward_teacher"), torch.no_grad():
        teacher_outputs = _by_image(objective.forward_teacher(model, batch, context), images)
    with _blaming(objective.name, "forward"), model.keyed_noise(context):
        return teacher_outputs | _by_image(objective.forward(model, batch | teacher_outputs, context), images)


def _by_image(outputs: object, images: int) -> Tensors:
    """Return the outputs, after checking that they are named tensors with one row for each image."""
    if not isinstance(outputs, dict):
        raise UserError(f"It must return a dictionary of tensors, not {_shape(outputs)}.")
    for name, output in outputs.items():
        if name in ("weights", "targets"):
            raise UserError(f"It returns `{name}`, which the batch has already. Use another name.")
        if not isinstance(output, Tensor) or output.shape[:1] != (images,):
            raise UserError(f"`{name}` must have a row for each of the {images} images, and is {_shape(output)}.")
    return outputs


def _loss(setup: Setup, model: Model, batch: Tensors, context: StepContext) -> Tensor:
    """Return the objective's loss for each image, after checking the form of all that `loss` returns."""
    images = len(batch["weights"])
    with _blaming(setup.objective.name, "loss"):
        result = setup.objective.loss(model, batch, context)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError("It must return the losses and a dictionary of parts to log, as in `return losses, {}`.")
        losses, parts = result
        if not isinstance(losses, Tensor) or losses.shape != (images,):
            raise UserError(f"It must give a loss for each of the {images} images, not {_shape(losses)}. Take no mean.")
        for name, part in parts.items():
            if name in _RESERVED or not (isinstance(name, str) and name.isidentifier()):
                raise UserError(f"A part cannot be named {name!r}. Use a plain word other than {', '.join(_RESERVED)}.")
            if not isinstance(part, Tensor) or part.shape not in ((), (images,)):
                raise UserError(f"The part `{name}` must be a tensor with a value for each image, not {_shape(part)}.")
        return losses


def _shape(value: object) -> str:
    return f"a tensor of {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _is_close(actual: Tensor | None, expected: Tensor) -> bool:
    if actual is None or actual.shape != expected.shape:
        return False
    actual, expected = actual.double(), expected.detach().double()
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=1e-4 * largest + 1e-6, equal_nan=True)


@contextmanager
def _blaming(name: str, method: str) -> Iterator[None]:
    """Turn any failure into a UserError that names the method, and the line of the user's own code."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}.{method}: {error}") from None
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == method]
        where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise UserError(f"{name}.{method} fails{where}: {error!r}") from None


class _Recording:
    """The exchanges of a lone worker. After `replay` each call gives what it gave then, as other workers would."""

    def __init__(self) -> None:
        self._results: list[Tensor] = []
        self._replayed: Iterator[Tensor] | None = None

    def replay(self) -> None:
        self._replayed = iter(self._results)

    def all_gather(self, rows: Tensor) -> Tensor:
        if self._replayed:
            return next(self._replayed)
        self._results.append(rows.detach().clone())
        return rows

    all_reduce = all_gather
