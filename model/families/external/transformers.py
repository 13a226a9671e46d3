"""Any of transformers' image models, or the image tower of one that also reads text. `args` are its config.json."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from vitrail.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Features, PatchMask
from vitrail.model.families.external.foreign import Foreign
from vitrail.model.families.external.patches import masking, with_patches
from vitrail.pipeline.decoding.crop import as_resolution

CLASSIFIERS: Mapping[str, Any] = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
POOLER = "add_pooling_layer"  # the one key of `args` that is an argument of the model, and not of its configuration
# The card holds the labels. The rest say how the weights were saved, or could name code or kernels to download.
_LEFT_OUT = {"id2label", "label2id", "num_labels", "problem_type", "vitrail", "transformers_version", "torch_dtype"}
_LEFT_OUT |= {"dtype", "auto_map", "custom_pipelines", "attn_implementation", "experts_implementation"}


class Transformers(Foreign):
    """The backbone around a transformers model.

    Its head is the library's own classifier, or a linear layer on the features where the library has none.
    """

    def make(self) -> nn.Module:
        a = self.architecture
        with quiet():
            changes = {"drop_path_rate": a.stochastic_depth} if a.stochastic_depth else {}
            config = configuration(a.args, **changes)
            with torch.device("meta"):
                plain = body_of(declared(config)(config))
            a.require(takes_images(plain), "it takes no images, so it is not an image backbone")
            self.options = resolution_options(plain, a.size)
            if a.classes and (classifier := _classifier(config, a.classes)):
                return classifier
            pooler_argument = {POOLER: a.args[POOLER]} if POOLER in a.args else {}
            body: nn.Module = type(plain)(plain.config, **pooler_argument)
        if not a.classes:
            return body
        with torch.no_grad():
            width = self._pooled(body.eval(), self.own_channels(torch.zeros(1, 3, *a.size))).shape[1]
        return nn.ModuleDict({"body": body.train(), "classifier": nn.Linear(width, a.classes)})

    def head_parts(self) -> Iterable[nn.Module]:
        return [part for name, part in self.wrapped.named_children() if re.search("classifier|head$|^fc$", name)]

    def logits(self, images: Tensor) -> Tensor:
        if not self.architecture.classes:
            return self._pooled(self.wrapped, images)
        if isinstance(self.wrapped, nn.ModuleDict):
            logits: Tensor = self.wrapped["classifier"](self._pooled(self.wrapped["body"], images))
            return logits
        return cast(Tensor, self.wrapped(pixel_values=images, **self.options)[0])  # not all of them name it `logits`

    def features_and_patches(self, images: Tensor, mask: PatchMask | None) -> Features:
        body = self._body()
        trained_token = getattr(getattr(body, "embeddings", None), "mask_token", None)
        if mask and trained_token is not None:  # what is learnt now is added to what the authors' model learnt
            mask = mask._replace(token=mask.token + trained_token.flatten())
        options = resolution_options(body, images.shape[2:])
        with masking(_patch_embedding(body), mask):
            output = body(pixel_values=images, **options)
        last = output["feature_maps"][-1] if "feature_maps" in output else output.get("last_hidden_state")
        return with_patches(pooled(body, output), last, images, self.patch_size)

    @property
    def patch_size(self) -> int | None:
        body = self._body()
        side = getattr(body.config, "patch_size", None)
        is_plain = isinstance(side, int) and not hasattr(body.config, "depths") and _patch_embedding(body) is not None
        return side if is_plain else None

    @property
    def token_width(self) -> int:
        return int(self._body().config.hidden_size)

    def _body(self) -> Any:
        return self.wrapped["body"] if isinstance(self.wrapped, nn.ModuleDict) else body_of(self.wrapped)

    def adapt_state_dict(
        self, tensors: Iterable[tuple[str, Tensor]], source: Architecture
    ) -> Iterator[tuple[str, Tensor]]:
        """Add or remove the prefix under which a classifier holds its body, as a head comes or goes."""
        stored = dict(tensors)
        if source.classes and not self.architecture.classes:
            prefix = _commonest_start(stored)
            stored = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
        elif self.architecture.classes and not source.classes:
            own = self.network.state_dict()
            prefix = _commonest_start(own)
            new_head = {name: own[name] for name in own if not name.startswith(prefix)}
            stored = new_head | {prefix + name: stored[name] for name in stored}
        return super().adapt_state_dict(stored.items(), source)

    def _pooled(self, body: nn.Module, images: Tensor) -> Tensor:
        return pooled(body, body(pixel_values=images, **self.options))


def pooled(body: nn.Module, output: Any) -> Tensor:
    """Return the library's pooled output; failing that the class token, or the mean over the image."""
    features: Tensor | None = output.get("pooler_output")
    if features is not None:
        return features.flatten(1)
    last: Tensor = output["feature_maps"][-1] if "feature_maps" in output else output["last_hidden_state"]
    if last.ndim == 4:
        return last.mean((2, 3))
    return last[:, 0] if hasattr(getattr(body, "embeddings", None), "cls_token") else last.mean(1)


def resolution_options(body: Any, size: Sequence[int]) -> dict[str, bool]:
    """Return the keywords with which the model takes images of this size."""
    is_resized = as_resolution(getattr(body.config, "image_size", 0)) != as_resolution(size)
    if is_resized and "interpolate_pos_encoding" in inspect.signature(body.forward).parameters:
        return {"interpolate_pos_encoding": True}
    return {}


def cleaned(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a config.json without private keys or those in `_LEFT_OUT`, at any depth."""
    kept = {key: value for key, value in settings.items() if key not in _LEFT_OUT and not key.startswith("_")}
    return {key: cleaned(value) if isinstance(value, dict) else value for key, value in kept.items()}


def configuration(settings: Mapping[str, Any], **changes: Any) -> Any:
    """Return the library's config object for a config.json, with `changes` made to its image tower."""
    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise UserError(f"transformers {transformers.__version__} has no `{kind}` model. A later one may: upgrade it.")
    if settings.get("backbone_config") or settings.get("backbone") or kind == "timm_backbone":
        raise UserError(f"A `{kind}` model is built on a backbone. Give that backbone's own weights.")
    config = transformers.CONFIG_MAPPING[kind].from_dict({k: v for k, v in cleaned(settings).items() if k != POOLER})
    for key, value in changes.items():
        setattr(getattr(config, "vision_config", None) or config, key, value)
    config.return_dict = True
    return config


def declared(config: Any) -> Any:
    """Return the class that the weights were saved from, or else the library's base model for the config."""
    model_class = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    for table in (transformers.MODEL_MAPPING, transformers.MODEL_FOR_BACKBONE_MAPPING):
        if type(config) in table:
            return table[type(config)]
    raise UserError(f"transformers has no model without a task's head for `{config.model_type}`.")


def body_of(model: Any) -> Any:
    """Return the part of a model that turns an image into features."""
    tower = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", None)
    towers = (module for module in model.modules() if type(getattr(module, "config", 0)) is type(tower))
    return next(towers, model.base_model if takes_images(model.base_model) else model)


def takes_images(model: nn.Module) -> bool:
    """Return whether the model's `forward` has a `pixel_values` argument."""
    return "pixel_values" in inspect.signature(model.forward).parameters


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the library's progress bars, and its reports of what Vitrail checks and reports itself."""
    logging: Any = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _classifier(config: Any, classes: int) -> nn.Module | None:
    """Return the library's own image classifier for a config, or None if it has none."""
    model_type = config.model_type.removesuffix("_vision_model")
    if model_type not in CLASSIFIERS:
        return None
    if model_type != config.model_type:  # the classifier on a tower takes the configuration of the whole model
        config = transformers.CONFIG_MAPPING[model_type].from_dict({"vision_config": config.to_dict()})
    names = [CLASSIFIERS[model_type]] if isinstance(CLASSIFIERS[model_type], str) else CLASSIFIERS[model_type]
    config.num_labels = classes
    saved_as = [name for name in names if name in (config.architectures or ())]
    model_class = getattr(transformers, saved_as[0] if saved_as else names[0])
    model: nn.Module = model_class(config)
    return model


def _patch_embedding(body: nn.Module) -> nn.Module | None:
    """Return the convolution that cuts a ViT's patches."""
    candidates = (module for name, module in body.named_modules() if "embeddings.patch_embedding" in name)
    return next((module for module in candidates if isinstance(module, nn.Conv2d)), None)


def _commonest_start(names: Iterable[str]) -> str:
    return Counter(name.partition(".")[0] for name in names).most_common(1)[0][0] + "."


def from_tensors(kind: Any, settings: Any, tensors: dict[str, Tensor]) -> tuple[Any, Any]:
    """Return a model of the library's with these tensors, and its report on those that did not fit."""
    with quiet():
        model, report = kind.from_pretrained(
            None,
            config=settings,
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    return model, report
