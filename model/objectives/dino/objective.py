"""DINO: a student sees crops of an image, and learns to give what its own moving average gives for other crops."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError
from vitrail.job_keys import DERIVED, Amount, Before, Count, Positive, Rate, Share, Whole, Within
from vitrail.model.families import FAMILIES, sizes
from vitrail.model.objectives.base import Objective, ParameterRate, Tensors
from vitrail.model.objectives.dino.masks import block_masks, mask_draws
from vitrail.model.objectives.dino.views import GLOBAL_VIEWS, LOCAL_VIEWS, multi_crop
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.pipeline.batch import BatchSpec, View

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vitrail.model.families.backbone import Backbone
    from vitrail.model.objectives.context import StepContext
    from vitrail.model.objectives.model import Model

_LOCAL_SHARE = 96 / 224  # of the global views' side
_RATE_BATCH = 1024  # default rates are for this batch, and follow the square root of its size
_NEW_RATE, _TRAINED_RATE = 2e-3, 2e-4  # public weights have been seen to collapse at 3.5e-4

Temperature = Annotated[float, Within(ge=0.02, le=1)]  # below that, exp(cosine / temperature) leaves fp32's range
_BOTH = Before(lambda value: value if isinstance(value, list | tuple) else (value, value))
_ZERO_IF_OFF = Before(lambda value: 0 if value is False or value == "off" else value)


@dataclass(frozen=True)
class HeadSizes:
    width: Annotated[int, Within(ge=1, le=2**14)] = 2048
    bottleneck: Annotated[int, Within(ge=2, le=2**12)] = 256


@dataclass(frozen=True, kw_only=True)
class Dino(Objective):
    """A key that is None follows the network, the stage's length, and whether the weights are trained already."""

    coupled = True
    averaged_backbone = "teacher"
    watches_features = True
    refused_keys = MappingProxyType(
        {
            "ema": "the saved weights are the teacher's, which is a moving average already",
            "cuda_graphs": "the teacher's temperature and the number of masked patches change from step to step",
            "freeze_backbone": "only the backbone is saved",
        }
    )

    name: str = "dino"
    local_crops: Annotated[int, Within(ge=0, le=32)] = 8
    local_resolution: Count | None = None
    local_crop_area: tuple[Share, Share] = (0.05, 0.32)
    prototypes: Annotated[int, Within(ge=2, le=2**20)] = 65536
    head: HeadSizes = HeadSizes()
    momentum: Rate = 0.992  # of the teacher at the first step; it rises to 1
    teacher_temperature: Annotated[tuple[Temperature, Temperature], _BOTH] = (0.04, 0.07)
    temperature_warmup_steps: Whole | None = None
    ibot: Annotated[Amount | None, _ZERO_IF_OFF] = None
    koleo: Annotated[Amount, _ZERO_IF_OFF] = 0.1
    heads_first_steps: Whole | None = None  # in which the backbone is held still
    head_lr_scale: Positive | None = None
    last_layer_frozen_steps: Whole | None = None
    is_trained: Annotated[bool, DERIVED] = False

    def __post_init__(self) -> None:
        if not 0 < self.local_crop_area[0] <= self.local_crop_area[1]:
            raise ValueError(f"local_crop_area is {list(self.local_crop_area)}: it needs 0 < least <= most")

    # Planning.

    def update_from_config(self, start: Card | None, sources: Mapping[str, Card]) -> Self:
        usual_scale = 1.0 if start is None else _NEW_RATE / _TRAINED_RATE  # new heads take a new network's rate
        return dataclasses.replace(self, is_trained=start is not None, head_lr_scale=self.head_lr_scale or usual_scale)

    def for_network(self, card: Card) -> Self:
        a = card.architecture
        patch = sizes(a).patch_size
        ibot = self.ibot
        if ibot is None:
            ibot = 1.0 if patch else 0.0
        a.require(patch or not ibot, "iBOT masks the patches of a plain ViT, and this is none. Set `objective.ibot: 0`")
        a.require(not (ibot and a.patch_dropout), "iBOT needs every patch. Leave out `patch_dropout`, or set `ibot: 0`")
        unit = patch or a.patch_size or 1
        side = self.local_resolution or unit * max(1, round(min(a.size) * _LOCAL_SHARE / unit))
        if self.local_crops:
            a.require(
                side % unit == 0,
                f"patches of {unit} px do not fill local crops of {side} px. Set `objective.local_resolution` to "
                f"{unit * max(1, round(side / unit))}, or leave it out",
            )
            a.require(
                FAMILIES[a.family].takes_size(a, side),
                f"it cannot take local crops of {side} px. Set `objective.local_resolution: {min(a.size)}`, or "
                "another size that it takes, or `local_crops: 0`",
            )
        return dataclasses.replace(self, ibot=ibot, local_resolution=side)

    def for_length(self, steps: int) -> Self:
        usual = {
            "temperature_warmup_steps": 3 * steps // 10,
            "last_layer_frozen_steps": steps // 100,
            "heads_first_steps": min(math.ceil(steps / 5), 2500, steps - 1) if self.is_trained else 0,
        }
        if (self.heads_first_steps or 0) >= steps:
            raise UserError(
                f"objective.heads_first_steps is {self.heads_first_steps:,} and the stage ends at step {steps:,}, so "
                "the backbone would never learn. Lower it, or leave it out."
            )
        unset: dict[str, Any] = {key: value for key, value in usual.items() if getattr(self, key) is None}
        return dataclasses.replace(self, **unset)

    def batch_spec(self, image: View) -> BatchSpec:
        return multi_crop(image, self.local_crops, self.local_resolution or 0, self.local_crop_area)

    def optimizer_defaults(self, batch_size: int) -> dict[str, Any]:
        rate = (_TRAINED_RATE if self.is_trained else _NEW_RATE) * math.sqrt(batch_size / _RATE_BATCH)
        shared = {"weight_decay": 0.04, "layer_decay": 0.9, "schedule": "cosine"}
        if self.is_trained:
            return shared | {"lr": float(f"{min(rate, _TRAINED_RATE):.2g}")}
        return shared | {"lr": float(f"{rate:.2g}"), "end_weight_decay": 0.4}

    def parameter_rate(self, name: str) -> ParameterRate:
        if not name.startswith("objective."):
            return ParameterRate(held_steps=self.heads_first_steps or 0)
        held_steps = self.last_layer_frozen_steps if ".last_layer." in name else 0
        return ParameterRate(self.head_lr_scale or 1, held_steps or 0)

    # Training.

    def build(self, backbone: "Backbone", sources: Mapping[str, "Backbone"]) -> "nn.Module":
        from vitrail.model.objectives.dino.networks import DinoModules

        return DinoModules(sources["teacher"], self.head.width, self.head.bottleneck, self.prototypes, bool(self.ibot))

    def initialise(self, modules: Any, seed: int, start: Weights | None) -> None:
        modules.initialise(seed)

    def forward_teacher(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        """Return the teacher's vectors for the whole global views, and the patches that the student will not see."""
        heads, images = model["teacher_heads"], len(batch["weights"])
        features = model["teacher"].forward_features(_global_views(batch), patches=bool(self.ibot))
        pooled = features.pooled.unflatten(0, (images, 2))
        outputs = {"teacher_features": pooled[:, 0], "teacher_vectors": heads["image"](pooled)}
        if self.ibot:
            masks = hidden_patches(model, context)
            outputs["teacher_patches"] = _masked_vectors(heads["patch"], features.patches, masks)
        return outputs

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        """Return the student's `features` of the global views, `vectors` of all views, and masked `patches`."""
        import torch

        from vitrail.model.families.backbone import PatchMask
        from vitrail.pipeline.loading.transfer import send

        student, heads, images, mask = model.backbone, model["heads"], len(batch["weights"]), None
        if self.ibot:
            masks = hidden_patches(model, context)
            mask = PatchMask(send(masks.reshape(2 * images, -1), context.device), model["mask_token"])
        features = student.forward_features(_global_views(batch), patches=bool(self.ibot), mask=mask)
        views = [features.pooled.unflatten(0, (images, 2))]
        if self.local_crops:
            local = student.forward_features(batch[LOCAL_VIEWS].flatten(0, -4), patches=False)
            views.append(local.pooled.unflatten(0, (images, self.local_crops)))
        outputs = {"features": views[0], "vectors": heads["image"](torch.cat(views, 1))}
        if self.ibot:
            outputs["patches"] = _masked_vectors(heads["patch"], features.patches, masks)
        return outputs

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        """Return DINO + ibot x iBOT + koleo x KoLeo."""
        from vitrail.model.objectives.dino import losses

        weights, temperature = batch["weights"], self.temperature_at(context.step)
        pairs = losses.differing_views(2 + self.local_crops, context.device)
        total, entropy = losses.prototype_loss(
            batch["vectors"],
            batch["teacher_vectors"],
            _prototypes(model, "image"),
            temperature,
            pairs,
            weights,
            context,
        )
        parts = {"dino_loss": total, "target_entropy": entropy}
        if self.ibot:
            parts["ibot_loss"] = _ibot_loss(model, batch, temperature, context)
            total = total + self.ibot * parts["ibot_loss"]
        if self.koleo:
            parts["koleo_loss"] = losses.koleo_loss(batch["features"], weights, context)
            total = total + self.koleo * parts["koleo_loss"]
        parts["effective_rank"], parts["spread"] = losses.rank_and_spread(batch["teacher_features"], weights, context)
        return total, parts

    def after_step(self, model: "Model", context: "StepContext") -> None:
        modules: Any = model.aux_modules
        modules.move_teacher(model.backbone, self.momentum_at(context.step, context.steps))

    def temperature_at(self, step: int) -> float:
        """Return the teacher's temperature, which goes in a line from its first value to its second."""
        first, last = self.teacher_temperature
        warmup = self.temperature_warmup_steps or 0
        return last if step > warmup else first + (last - first) * (step - 1) / warmup

    def momentum_at(self, step: int, steps: int) -> float:
        """Return the teacher's momentum, which follows a cosine up to 1."""
        return 1 - (1 - self.momentum) * (1 + math.cos(math.pi * (step - 1) / steps)) / 2


def _global_views(batch: Tensors) -> "Tensor":
    """Return [n x 2, 3, H, W], with each image's two views together."""
    import torch

    return torch.stack([batch[name] for name in GLOBAL_VIEWS], 1).flatten(0, 1)


def _prototypes(model: "Model", head: str) -> tuple["Tensor", "Tensor"]:
    return model["heads"][head].prototypes(), model["teacher_heads"][head].prototypes()


def hidden_patches(model: "Model", context: "StepContext") -> NDArray[np.bool_]:
    """Return iBOT's masks for the context's images, [n, 2, patches]. They stay on the host, as they decide shapes."""
    rows, columns = (side // (model.backbone.patch_size or 1) for side in model.backbone.architecture.size)
    return block_masks(context.host_uniform("ibot", mask_draws((rows, columns))), (rows, columns))


def _places(masks: NDArray[Any], device: Any) -> "Tensor":
    """Return the flat positions of a host mask's true values, on a device."""
    from vitrail.pipeline.loading.transfer import send

    return send(masks.ravel().nonzero()[0], device)


def _masked_vectors(head: "nn.Module", patches: Any, masks: NDArray[Any]) -> "Tensor":
    """Return [n, patches, D]: the head's vectors at the hidden patches of each image's masked view, else zeros."""
    vectors = head(patches.flatten(0, 1).index_select(0, _places(masks, patches.device)))
    images, _, count = masks.shape
    spread_out = vectors.new_zeros(images * count, vectors.shape[1])
    result: Tensor = spread_out.index_copy(0, _places(masks.max(1), patches.device), vectors)
    return result.view(images, count, -1)


def _ibot_loss(model: "Model", batch: Tensors, temperature: float, context: "StepContext") -> "Tensor":
    """Return [n]: the mean loss of an image's hidden patches, averaged with the 0 of its unmasked view."""
    from vitrail.model.objectives.dino.losses import prototype_loss
    from vitrail.pipeline.loading.transfer import send

    hidden: NDArray[Any] = hidden_patches(model, context).max(1)
    places = _places(hidden, context.device)
    student, teacher = (batch[key].flatten(0, 1)[places, None] for key in ("patches", "teacher_patches"))
    weights, one_pair = batch["weights"][places // hidden.shape[1]], student.new_ones(1, 1)
    losses, _ = prototype_loss(student, teacher, _prototypes(model, "patch"), temperature, one_pair, weights, context)
    sums = losses.new_zeros(hidden.size).index_copy(0, places, losses).view(hidden.shape).sum(1)
    return sums / send(2 * hidden.sum(1), context.device)
