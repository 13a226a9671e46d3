"""Masked autoencoding: the network sees a few of an image's patches, and a decoder gives the pixels of the rest."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self

from vitrail.cluster.errors import UserError
from vitrail.cluster.fields import Count, Within, plain
from vitrail.model.families import MAX_BLOCKS, vit
from vitrail.model.families.architecture import Architecture, Cost, block_matrices, layer, size
from vitrail.model.families.footprint import FLOAT, KERNEL, PRODUCT, STREAM, Part
from vitrail.model.objectives.objective import Objective, Pass, Work
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights

if TYPE_CHECKING:
    from torch import Tensor, nn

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

    frozen, views = ("positions",), ("image", "visible", "reconstruction")

    name: str = "mae"
    mask: Annotated[float, Within(gt=0, lt=1)] | None = None
    normalise_targets: bool | None = None
    decoder: DecoderSizes = DecoderSizes()

    def given(self, start: Card | None, teacher: Card | None) -> Self:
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

    def work(self, a: Architecture) -> Work:
        d, visible, pixels = self._decoder(a), self._visible(a), 3 * a.patch_size**2
        seen, tokens, hidden = visible + a.has_class_token, a.kept_patches + a.has_class_token, a.kept_patches - visible
        shapes = vit.block_shapes(d) | layer("embedding", d.width, a.width) | layer("norm", d.width)
        shapes |= layer("pixels", pixels, d.width) | {"mask_token": (d.width,), "positions": (a.tokens, d.width)}
        block_macs, block = vit.block_cost(d, tokens)
        macs = (seen * a.width + hidden * pixels) * d.width + d.depth * block_macs
        stream, errors = tokens * d.width * STREAM, hidden * pixels * FLOAT
        first = Part(seen * a.width * (PRODUCT + STREAM), 3 * tokens * d.width * FLOAT, 3 * stream)
        rest, kept = size(shapes) - d.depth * block.parameters, stream + hidden * d.width * PRODUCT + errors
        last = Part(kept, 4 * errors | 2 * stream, kept + 3 * errors, None, rest * KERNEL, rest)
        decoder = Cost(size(shapes), macs, macs, (first, *[block] * d.depth, last), block_matrices(shapes))
        return Work(vit.cost(a, visible, every_token=True) + decoder)

    def kept(self) -> dict[str, Any]:
        return dict(plain(self))

    def notes(self, start: Card) -> list[str]:
        if self._continues(start):
            return []
        why = "have a decoder of other sizes" if self._stored(start) else "come with no MAE decoder"
        return [f"The weights {why}, so a new one is trained."]

    def draws(self, a: Architecture) -> int:
        return a.grid**2

    def initial(self, a: Architecture, tensors: "Iterator[tuple[str, Tensor]]") -> "Iterator[tuple[str, Tensor]]":
        from vitrail.model.objectives.mae_decoder import fixed_positions

        return ((name, fixed_positions(a, t.shape[1]) if name == "positions" else t) for name, t in tensors)

    def modules(self, a: Architecture, seed: int, start: Weights | None) -> "nn.Module":
        from vitrail.model.objectives.mae_decoder import build

        return build(self._decoder(a), a.width, seed, start if start and self._continues(start.card) else None)

    def image_losses(self, each: Pass) -> "Tensor":
        """The mean squared error over the hidden patches."""
        predicted, patches, _ = self._predict(each)
        if self.normalise_targets:
            mean, deviation = _moments(patches)
            patches = (patches - mean) / deviation
        return (predicted - patches).square().mean((1, 2))

    def picture(self, each: Pass) -> "Tensor":
        """Each image, what the network saw of it, and that with the decoder's pixels in the hidden patches."""
        import torch

        from vitrail.model.objectives.mae_decoder import pasted

        predicted, patches, hidden = self._predict(each)
        if self.normalise_targets:  # the decoder is not asked for a patch's mean and contrast, so it is lent them
            mean, deviation = _moments(patches)
            predicted = predicted * deviation + mean
        changed = (pasted(each.images, hidden, pixels) for pixels in (torch.zeros_like(patches), predicted))
        return torch.stack([each.images, *changed], 1)

    def _predict(self, each: Pass) -> "tuple[Tensor, Tensor, Tensor]":
        """The hidden patches' pixels [n, M, values], predicted and true, and their numbers [n, M]."""
        from vitrail.model.objectives.mae_decoder import patches_of

        assert each.draws is not None
        encoder: Any = each.replica.backbone
        a, decoder = encoder.architecture, each.replica.root.beside
        order = each.draws.argsort(dim=1, stable=True)[:, : a.kept_patches]
        visible, hidden = order.tensor_split([self._visible(a)], 1)

        def decode(images: "Tensor") -> "Tensor":
            predicted: Tensor = decoder(encoder.tokens(images, each.noise, visible), order)
            return predicted

        return each.replica.forward(decode, each.images).float(), patches_of(each.images, a.patch_size, hidden), hidden

    def _visible(self, a: Architecture) -> int:
        return int(a.kept_patches * (1 - (self.mask or 0)))

    def _decoder(self, a: Architecture) -> Architecture:
        """Its blocks have the encoder's numerics, and none of its regularisation."""
        return dataclasses.replace(a, **vars(self.decoder), dropout=0.0, layer_scale=0.0)

    def _stored(self, start: Card | None) -> dict[str, Any] | None:
        return dict(start.objective) if start and start.objective.get("name") == self.name else None

    def _continues(self, start: Card) -> bool:
        return bool(stored := self._stored(start)) and stored["decoder"] == vars(self.decoder)  # type: ignore[index]


def _stated(settings: object) -> dict[str, Any]:
    return {key: value for key, value in vars(settings).items() if value is not None}


def _moments(patches: "Tensor") -> "tuple[Tensor, Tensor]":
    return patches.mean(2, keepdim=True), (patches.var(2, keepdim=True) + 1e-6).sqrt()
