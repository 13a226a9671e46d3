"""A text model of transformers as a tower, with the projections, scale and bias that pair it with an image tower."""

import math
from collections.abc import Mapping
from typing import Any, Self, cast

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from vitrail.errors import UserError
from vitrail.model.families.external.transformers import configuration, quiet

_CLASSES = {"siglip_text_model": "SiglipTextModel", "clip_text_model": "CLIPTextModel"}
# These were trained on their padding and with no attention mask, and score far lower when they are given one.
UNMASKED_TOWERS = tuple(_CLASSES)
_FIRST_LOGITS = {"siglip": (10.0, -10.0), "clip": (1 / 0.07, 0.0)}  # the papers' scale and bias


def tower_class(config: Any) -> Any:
    """Return the library's class that turns tokens into features, for this configuration."""
    if config.model_type in _CLASSES:
        return getattr(transformers, _CLASSES[config.model_type])
    for table in (transformers.MODEL_FOR_TEXT_ENCODING_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in table:
            return table[type(config)]
    raise UserError(f"transformers has no text model for `{config.model_type}`.")


class TextTower(nn.Module):
    """Embeds texts, and an image tower's features, as unit vectors of one width.

    The tower stays in evaluation mode, since its dropout would depend on how the batch is cut.
    """

    def __init__(
        self, config: Mapping[str, Any], image_width: int, width: int, projects_images: bool, projects_text: bool
    ) -> None:
        super().__init__()
        with quiet():
            settings = configuration(config)
            self.tower = tower_class(settings)(settings).float().eval()
        self.image_width = image_width
        self._is_masked = settings.model_type not in UNMASKED_TOWERS
        text_width = settings.projection_size if settings.model_type == "siglip_text_model" else settings.hidden_size
        self.text_projection = nn.Linear(text_width, width, bias=False) if projects_text else nn.Identity()
        self.image_projection = nn.Linear(image_width, width, bias=False) if projects_images else nn.Identity()
        self.logit_scale = nn.Parameter(torch.zeros(1))  # its logarithm
        self.logit_bias = nn.Parameter(torch.zeros(1))

    @property
    def blocks(self) -> list[nn.Module]:
        """The tower's layers, which are each sharded, compiled and recomputed as one."""
        lists = [module for module in self.tower.modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=()))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tower.eval()
        return self

    @torch.no_grad()
    def reset_logits(self, loss: str) -> None:
        """Give the scale and the bias the values that a new model of this loss starts with."""
        scale, bias = _FIRST_LOGITS[loss]
        self.logit_scale.fill_(math.log(scale))
        self.logit_bias.fill_(bias)

    def text_features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return the library's pooled output for [n, length] tokens, or failing that the mean over each text."""
        if not self._is_masked:
            return cast(Tensor, self.tower(input_ids=tokens.long()).pooler_output)
        mask = functional.pad(mask[:, 1:].long(), (1, 0), value=1)  # a filler's row must attend to something
        output = self.tower(input_ids=tokens.long(), attention_mask=mask)
        if output.get("pooler_output") is not None:
            return cast(Tensor, output["pooler_output"])
        hidden: Tensor = output["last_hidden_state"]
        return (hidden * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)

    def embed_text(self, features: Tensor) -> Tensor:
        """Return unit vectors [n, width] in fp32, from `text_features`."""
        return functional.normalize(self.text_projection(features).float())

    def embed_images(self, features: Tensor) -> Tensor:
        """Return unit vectors [n, width] in fp32, from the image tower's features."""
        return functional.normalize(self.image_projection(features).float())
