"""SigLIP and CLIP: an image's embedding is to lie near its caption's, and far from the batch's other captions."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from vitrail.errors import UserError
from vitrail.job_keys import DERIVED, Off, Text, Within
from vitrail.model.families import sizes
from vitrail.model.objectives.base import LOCATION, Objective, Tensors
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.model.weights.text import TextModel, new_text_tower, text_tensors
from vitrail.model.weights.text_side import TextSide
from vitrail.pipeline import rng
from vitrail.pipeline.batch import IMAGE, BatchSpec, View
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vitrail.model.families.backbone import Backbone
    from vitrail.model.objectives.context import StepContext
    from vitrail.model.objectives.model import Model

_LARGEST_CLIP_SCALE = 100
_PAIRED_RATE, _TRAINED_RATE, _NEW_RATE = 1e-5, 1e-4, 5e-4  # for towers that are aligned, only trained, or new


@dataclass(frozen=True, kw_only=True)
class Siglip(Objective):
    """The keys of `objective: siglip`, and its step. The objective's own modules are a `TextTower`."""

    coupled = True
    needs_captions = True
    reads_length = False
    # A caption may say "left", quote a sign or name what is at the edge.
    augment_defaults = MappingProxyType({"flip": False, "crop_area": (0.9, 1.0)})
    refused_keys = MappingProxyType({"freeze_backbone": "`objective.freeze: image` holds the image tower still"})

    name: str = "siglip"
    text: Annotated[Text | None, LOCATION] = None  # in place of the text tower of `from`
    new_text: bool = False  # whether only that model's shape and tokenizer are taken
    tokens: Annotated[int, Within(ge=2, le=8192)] | None = None
    freeze: Annotated[Literal["image", "text"] | None, Off] = None
    has_trained_images: Annotated[bool, DERIVED] = False
    text_model: Annotated[TextModel | None, DERIVED] = None
    stored_side: Annotated[TextSide | None, DERIVED] = None  # of `from`, if that is the one that goes on
    side: Annotated[TextSide | None, DERIVED] = None  # the one that is trained

    def __post_init__(self) -> None:
        for key in ("new_text", "tokens"):
            if getattr(self, key) and not self.text:
                raise ValueError(f"`{key}` is for the model that `text` names. Give that, or leave `{key}` out")
        if self.new_text and self.freeze == "text":
            raise ValueError("`freeze: text` would keep the random weights of `new_text`. Remove one of the two")

    # Planning.

    def update_from_config(self, start: Card | None, sources: Mapping[str, Card]) -> Self:
        if start is None and self.freeze == "image":
            raise UserError("`objective.freeze: image` would keep a new network's random weights. Give `from`.")
        return dataclasses.replace(self, has_trained_images=start is not None)

    def with_text(
        self, card: Card, stored: Callable[[], TextSide | None], open_model: Callable[[str, bool], TextModel]
    ) -> Self:
        if self.text:
            model = open_model(self.text, not self.new_text)
            if (self.tokens or 0) > model.positions:
                raise UserError(f"objective.tokens is {self.tokens}, and the text model takes {model.positions}.")
            tokenizer = dataclasses.replace(model.tokenizer, length=self.tokens or model.tokenizer.length)
            width = sizes(card.architecture).features
            side = TextSide(model.config, tokenizer, self.name, width, projects_images=False, projects_text=True)
            return dataclasses.replace(self, text_model=model, tokens=tokenizer.length, side=side)
        if not (stored_side := stored()):
            raise UserError(
                f"`objective: {self.name}` needs a text tower, and this network has none. Start `from` CLIP's or "
                f"SigLIP's weights, or name a text model: `objective: {{name: {self.name}, text: hf://org/name}}`."
            )
        return dataclasses.replace(self, stored_side=stored_side, side=dataclasses.replace(stored_side, loss=self.name))

    @property
    def trains_backbone(self) -> bool:
        return self.freeze != "image"

    @property
    def scores_first_weights(self) -> bool:
        return self.stored_side is not None

    def batch_spec(self, image: View) -> BatchSpec:
        transforms = image.transforms
        if transforms.mixup or transforms.cutmix or transforms.repeats > 1:
            raise UserError(
                f"`objective: {self.name}` matches each image with one caption of the batch. Leave out `mixup`, "
                "`cutmix` and `repeats`."
            )
        return BatchSpec({IMAGE: image}, tokenizer=self.text_side.tokenizer)

    def optimizer_defaults(self, batch_size: int) -> dict[str, Any]:
        shared = {"betas": (0.9, 0.98), "layer_decay": 1.0, "schedule": "cosine"}
        if self.stored_side:
            return shared | {"lr": _PAIRED_RATE, "weight_decay": 0.0}
        trains_new_images = not self.has_trained_images
        trains_known_text = not self.new_text and self.freeze != "text"
        is_all_new = not trains_known_text and (trains_new_images or self.freeze == "image")
        return shared | {"lr": _NEW_RATE if is_all_new else _TRAINED_RATE, "weight_decay": 0.1}

    def identity(self) -> dict[str, Any]:
        text = self.text_model.digest if self.text_model else None  # its tensors, and not where they lie
        return super().identity() | {"text": text, "text_side": self.text_side.to_dict()}

    def saved_config(self) -> dict[str, Any]:
        return {"name": self.name}

    @property
    def text_side(self) -> TextSide:
        assert self.side
        return self.side

    # Training.

    def build(self, backbone: "Backbone", sources: Mapping[str, "Backbone"]) -> "nn.Module":
        import torch

        with torch.device("meta"):
            modules = new_text_tower(self.text_side, backbone.width)
        self._freeze(modules)
        return modules

    def initialise(self, modules: Any, seed: int, start: Weights | None) -> None:
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.key(seed, "text")))
            new = new_text_tower(self.text_side, modules.image_width)
        if start and self.stored_side:
            new.load_state_dict(text_tensors(start, self.stored_side))
        elif self.text_model and not self.new_text:
            new.tower.load_state_dict(new.tower.state_dict() | self.text_model.tensors())
        is_unset = not (new.logit_scale.any() or new.logit_bias.any())  # as transformers leaves a new model's
        if is_unset or (self.stored_side and self.stored_side.loss != self.name):
            new.reset_logits(self.name)
        for name, part in (*new.named_children(), *new.named_parameters(recurse=False)):
            setattr(modules, name, part)
        self._freeze(modules)

    def _freeze(self, modules: Any) -> None:
        """Take the gradients from a tower that is held still. A new projection learns all the same."""
        if self.freeze == "image":
            modules.image_projection.requires_grad_(False)
        if self.freeze == "text":
            modules.tower.requires_grad_(False)
            modules.text_projection.requires_grad_(self.stored_side is None)

    def forward_teacher(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        """Return the features of a tower that is held still, so that it runs only once for each image."""
        if self.freeze == "image":
            return {"image_features": _image_features(model, batch)}
        return {"text_features": _text_features(model, batch)} if self.freeze == "text" else {}

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        """Return the embeddings of the images and of their captions."""
        modules: Any = model.aux_modules
        images = batch["image_features"] if self.freeze == "image" else _image_features(model, batch)
        texts = batch["text_features"] if self.freeze == "text" else _text_features(model, batch)
        return {"image_embeddings": modules.embed_images(images), "text_embeddings": modules.embed_text(texts)}

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        from vitrail.model.objectives.contrastive.losses import siglip_loss

        images, texts, weights = batch["image_embeddings"], batch["text_embeddings"], batch["weights"]
        scale, bias = model["logit_scale"].exp(), model["logit_bias"]
        parts = _parts(batch, scale) | {"logit_bias": bias.expand(len(weights))}
        return siglip_loss(images, texts, scale, bias, weights, context), parts


@dataclass(frozen=True, kw_only=True)
class Clip(Siglip):
    """`objective: clip` has the same keys and towers, with a softmax in place of the sigmoid."""

    name: str = "clip"

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        from vitrail.model.objectives.contrastive.losses import clip_loss

        images, texts, scale = batch["image_embeddings"], batch["text_embeddings"], model["logit_scale"].exp()
        return clip_loss(images, texts, scale, batch["weights"], context), _parts(batch, scale)

    def after_step(self, model: "Model", context: "StepContext") -> None:
        model["logit_scale"].clamp_(0, math.log(_LARGEST_CLIP_SCALE))

    def _freeze(self, modules: Any) -> None:
        super()._freeze(modules)
        modules.logit_bias.requires_grad_(False)  # a softmax cannot tell


def _image_features(model: "Model", batch: Tensors) -> "Tensor":
    return model.backbone.features(batch[IMAGE])


def _text_features(model: "Model", batch: Tensors) -> "Tensor":
    modules: Any = model.aux_modules
    features: Tensor = modules.text_features(batch[TOKENS], batch[TOKEN_MASK])
    return features


def _parts(batch: Tensors, scale: "Tensor") -> Tensors:
    """Return what is logged beside the loss: the cosine of each image and its caption, and the scale."""
    similarity = (batch["image_embeddings"].detach() * batch["text_embeddings"].detach()).sum(1)
    return {"similarity": similarity, "logit_scale": scale.expand(len(similarity))}
