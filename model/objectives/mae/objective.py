"""Masked autoencoding: the network sees a few of an image's patches, and a decoder gives the pixels of the rest."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self

from vitrail.errors import UserError
from vitrail.job_keys import Count, Within
from vitrail.model.families import MAX_BLOCKS
from vitrail.model.families.architecture import Architecture
from vitrail.model.objectives.base import Objective, Tensors
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vitrail.model.families.backbone import Backbone
    from vitrail.model.objectives.context import StepContext
    from vitrail.model.objectives.model import Model

PAPER: dict[str, Any] = {"mask": 0.75, "normalise_targets": True, "decoder": {"width": 512, "depth": 8, "heads": 16}}


@dataclass(frozen=True)
class DecoderSizes:
    width: Count | None = None
    depth: Annotated[int, Within(ge=1, le=MAX_BLOCKS)] | None = None
    heads: Count | None = None
    mlp: Count | None = None  # 4 x width


@dataclass(frozen=True, kw_only=True)
class Mae(Objective):
    """A key that is None takes the value of the MAE weights that the stage starts from, or else the paper's."""

    uses_every_parameter = True
    reads_length = False
    frozen_parameters = ("positions",)
    picture_captions = ("image", "visible", "reconstruction")

    name: str = "mae"
    mask: Annotated[float, Within(gt=0, lt=1)] | None = None
    normalise_targets: bool | None = None
    decoder: DecoderSizes = DecoderSizes()

    def update_from_config(self, start: Card | None, sources: Mapping[str, Card]) -> Self:
        usual = self._stored(start) or PAPER
        sizes = usual["decoder"] | _stated(self.decoder)
        if not self.decoder.mlp and (usual is PAPER or sizes["width"] != usual["decoder"]["width"]):
            sizes["mlp"] = 4 * sizes["width"]
        if sizes["width"] % math.lcm(4, sizes["heads"]):
            raise UserError(
                f"objective.decoder: the width {sizes['width']} must be a multiple of 4 and of the {sizes['heads']} "
                "heads. Set `width` or `heads`."
            )
        settings: dict[str, Any] = {**usual, **_stated(self), "decoder": DecoderSizes(**sizes)}
        return type(self)(**settings)

    def for_network(self, card: Card) -> Self:
        a = card.architecture
        if a.family != "vit":
            raise UserError(
                f"`objective: mae` needs a plain ViT, which can leave patches out, and {a.name} is not one. Start "
                "from ViT or MAE weights, or learn from this network with `objective: distill`."
            )
        a.require(not a.pre_logits, "`objective: mae` would not train a pre-logits layer. Leave out `pre_logits`")
        a.require(a.width % 4 == 0, f"the positions of `objective: mae` need a width that 4 divides, not {a.width}")
        a.require(
            0 < self._visible(a) < a.kept_patches,
            f"`objective.mask` {self.mask} leaves {self._visible(a)} of {a.kept_patches} patches visible, and some "
            "must be seen and some hidden. Change it, or use a larger `resolution` or smaller patches",
        )
        return self

    def saved_config(self) -> dict[str, Any]:
        return self.settings()

    def notes(self, start: Card) -> list[str]:
        if self._continues(start):
            return []
        why = "have a decoder of other sizes" if self._stored(start) else "come with no MAE decoder"
        return [f"The weights {why}, so a new one is trained."]

    def initial_tensors(
        self, a: Architecture, tensors: Iterator[tuple[str, "Tensor"]]
    ) -> Iterator[tuple[str, "Tensor"]]:
        from vitrail.model.objectives.mae.decoder import fixed_positions

        return ((name, fixed_positions(a, t.shape[1]) if name == "positions" else t) for name, t in tensors)

    def build(self, backbone: "Backbone", sources: Mapping[str, "Backbone"]) -> "nn.Module":
        import torch

        from vitrail.model.objectives.mae.decoder import Decoder

        with torch.device("meta"):
            return Decoder(self._decoder(backbone.architecture), backbone.architecture.width)

    def initialise(self, modules: Any, seed: int, start: Weights | None) -> None:
        modules.initialise(seed, start if start and self._continues(start.card) else None)

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        """Return the numbers [n, M] of the hidden patches, and their predicted pixels [n, M, values]."""
        encoder: Any = model.backbone
        a = encoder.architecture
        mask_rand = context.uniform("mae", a.patches)
        order = mask_rand.argsort(dim=1, stable=True)[:, : a.kept_patches]
        visible, hidden = order.tensor_split([self._visible(a)], 1)
        return {"hidden": hidden, "predicted": model.aux_modules(encoder.tokens(batch["image"], keep=visible), order)}

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        """Return the mean squared error over the hidden patches."""
        patches = _hidden_patches(model, batch)
        if self.normalise_targets:
            mean, deviation = _moments(patches)
            patches = (patches - mean) / deviation
        return (batch["predicted"] - patches).square().mean((1, 2)), {}

    def picture(self, model: "Model", batch: Tensors, context: "StepContext") -> "Tensor":
        """Return each image, what the network saw of it, and that with the decoder's pixels in the hidden patches."""
        import torch

        from vitrail.model.objectives.mae.decoder import pasted

        images, predicted = batch["image"], batch["predicted"]
        if self.normalise_targets:  # the decoder is not asked for a patch's mean and contrast, so it is lent them
            mean, deviation = _moments(_hidden_patches(model, batch))
            predicted = predicted * deviation + mean
        visible = pasted(images, batch["hidden"], torch.zeros_like(predicted))
        return torch.stack([images, visible, pasted(images, batch["hidden"], predicted)], 1)

    def _visible(self, a: Architecture) -> int:
        return int(a.kept_patches * (1 - (self.mask or 0)))

    def _decoder(self, a: Architecture) -> Architecture:
        """Its blocks have the encoder's numerics, and none of its regularisation."""
        return dataclasses.replace(a, **vars(self.decoder), dropout=0.0, layer_scale=0.0)

    def _stored(self, start: Card | None) -> dict[str, Any] | None:
        return dict(start.objective) if start and start.objective.get("name") == self.name else None

    def _continues(self, start: Card) -> bool:
        stored = self._stored(start)
        return stored is not None and stored["decoder"] == vars(self.decoder)


def _stated(settings: object) -> dict[str, Any]:
    return {key: value for key, value in vars(settings).items() if value is not None}


def _hidden_patches(model: "Model", batch: Tensors) -> "Tensor":
    from vitrail.model.objectives.mae.decoder import patches_of

    return patches_of(batch["image"], model.backbone.architecture.patch_size, batch["hidden"])


def _moments(patches: "Tensor") -> "tuple[Tensor, Tensor]":
    return patches.mean(2, keepdim=True), (patches.var(2, keepdim=True) + 1e-6).sqrt()
