"""The trial passes that count a step's multiply-adds and memory."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from vitrail.cluster.patching import replaced
from vitrail.errors import UserError
from vitrail.model.cost.footprint import Cost, Work, training_bytes
from vitrail.model.cost.ledger import Ledger
from vitrail.model.objectives.base import Tensors
from vitrail.model.objectives.context import StepContext
from vitrail.model.objectives.model import Model
from vitrail.model.training.optimizer import block_matrices
from vitrail.model.training.parallel import units_of
from vitrail.model.training.rehearsal import LikePeers, made_up_batch, made_up_context, made_up_model
from vitrail.model.training.setup import Setup

T = TypeVar("T")
IMAGES = 2  # in a trial pass


class Counter:
    """The costs of one setup, each counted when it is first asked for."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._device = setup, torch.device("meta")
        self._outputs: Tensors = {}  # of the last training pass

    @functools.cached_property
    def work(self) -> Work:
        """The cost of a training step for one image."""
        return self._count(self._training_pass)

    @functools.cached_property
    def published_flops(self) -> int:
        """A step's FLOPs for one image, with the work that our networks skip."""

        def in_full() -> Work:
            with ExitStack() as stack:
                for backbone in self._model.backbones():
                    stack.enter_context(replaced(backbone, skips_unread=False))
                return self._training_pass(with_memory=False)

        skips = any(backbone.skips_unread for backbone in self._model.backbones())
        return (self._count(in_full) if skips else self.work).flops

    @functools.cached_property
    def inference(self) -> Cost:
        """The cost of scoring one image."""

        def run() -> Cost:
            backbone, batch = self._model.eval().backbone, made_up_batch(self._setup, IMAGES, self._device)
            with torch.no_grad(), self._counting(batch) as (macs, ledger):
                backbone.outputs(batch["image"])
            return _cost(macs, ledger, backbone.parameters())

        return self._count(run)

    def loss_bytes(self, images: int, batch_size: int) -> int:
        """Return the peak of a coupled loss on so many images of the batch, with the outputs that it is given."""
        _ = self.work
        counted = images if self._device.type == "meta" else IMAGES  # real tensors would take as long as training
        context = made_up_context(self._setup, counted, batch_size, self._device, LikePeers(batch_size))
        outputs = {name: _with_rows(output, counted) for name, output in self._outputs.items()}
        batch = made_up_batch(self._setup, counted, self._device) | outputs
        with torch.enable_grad(), self._counting(batch) as (_, ledger):
            ledger.autocast = False
            self._setup.objective.loss(self._model, batch, context)
        # The outputs are held once for each micro-batch and once joined, and so are their gradients.
        held = sum(output.nbytes * (4 if output.requires_grad else 2) for output in outputs.values())
        return held * images // counted + training_bytes(ledger.segments(0), images, "fp32", False, 0)

    @functools.cached_property
    def _model(self) -> Model:
        return made_up_model(self._setup, self._device)

    @torch.inference_mode(False)
    def _count(self, run: Callable[[], T]) -> T:
        """Return what `run` does. Code that reads a tensor's values fails on the meta device, and is run on the CPU."""
        try:
            return run()
        except Exception as error:
            if self._device.type != "meta" or isinstance(error, UserError):
                raise
        self._device = torch.device("cpu")
        vars(self).pop("_model", None)
        with torch.random.fork_rng(devices=[]):
            return run()

    def _training_pass(self, with_memory: bool = True) -> Work:
        model, objective = self._model.train(), self._setup.objective
        batch = made_up_batch(self._setup, IMAGES, self._device)
        context = made_up_context(self._setup, IMAGES, IMAGES, self._device, LikePeers(IMAGES))
        frozen = {parameter for each in model.backbones() if each.is_frozen for parameter in each.parameters()}
        frozen |= {parameter for parameter in model.aux_modules.parameters() if not parameter.requires_grad}
        trained = set(model.parameters()) - frozen
        with torch.no_grad(), self._counting(batch, with_memory) as (macs, ledger):
            taught = objective.forward_teacher(model, batch, context)
        frozen_cost = _cost(macs, ledger, frozen)
        with torch.enable_grad(), self._counting(batch | taught, with_memory) as (macs, ledger):
            ledger.draws = context.draws
            self._outputs = taught | self._student(batch | taught, context)
            before_loss = ledger.segments(sum(map(Tensor.numel, trained)))
            ledger.autocast = False
            objective.loss(model, batch | self._outputs, context)
        matrices = (matrix for matrix in block_matrices(model.backbone, model.aux_modules) if matrix.requires_grad)
        cost = _cost(macs, ledger, trained, matrices)
        # A coupled loss does not grow as a micro-batch does, so `loss_bytes` counts its memory.
        work = Work(replace(cost, segments=before_loss) if objective.coupled else cost, frozen_cost)
        if not self._setup.tuning.freezes:
            return work
        fixed = sum(parameter.numel() for parameter in trained if not parameter.requires_grad)
        return replace(work, fixed_parameters=fixed, backward_macs=macs.backward // IMAGES)

    def _student(self, batch: Tensors, context: StepContext) -> Tensors:
        with self._model.keyed_noise(context):
            return self._setup.objective.forward(self._model, batch, context)

    @contextmanager
    def _counting(self, batch: Tensors, with_memory: bool = True) -> Iterator[tuple["_MultiplyAdds", Ledger]]:
        ledger = Ledger(self._model, units_of(self._model), batch.values(), len(batch["weights"]))
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the CPU's fused attention has no count
            macs = stack.enter_context(_MultiplyAdds())  # type: ignore[no-untyped-call]
            if with_memory:
                stack.enter_context(ledger.recording())
            yield macs, ledger


class _MultiplyAdds(TorchDispatchMode):
    """torch's own formulas for products and convolutions, without its slow breakdown by module."""

    count = backward = 0  # a product is made once more going back for each factor that takes a gradient

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if formula := flop_registry.get(function.overloadpacket):
            macs = formula(*args, **kwargs or {}, out_val=result) // 2
            factors = [each for each in args if isinstance(each, Tensor) and each.ndim > 1][-2:]
            self.count += macs
            self.backward += macs * sum(factor.requires_grad for factor in factors)
        return result


def _cost(macs: _MultiplyAdds, ledger: Ledger, held: Iterable[nn.Parameter], matrices: Iterable[Tensor] = ()) -> Cost:
    parameters = sum(map(Tensor.numel, held))
    return Cost(parameters, macs.count // IMAGES, ledger.segments(parameters), sum(map(Tensor.numel, matrices)))


def _with_rows(output: Tensor, rows: int) -> Tensor:
    repeated = output.detach()[torch.arange(rows, device=output.device) % len(output)]
    return repeated.requires_grad_(output.requires_grad)
