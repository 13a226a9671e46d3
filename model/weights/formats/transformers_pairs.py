"""Writing image-text weights as one model of transformers: a SigLIP, a CLIP, or else a dual encoder."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.external.text_tower import UNMASKED_TOWERS, TextTower
from vitrail.model.families.external.transformers import configuration, declared, quiet
from vitrail.model.weights import probe
from vitrail.model.weights.text_side import TextSide
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS

log = logging.getLogger(__name__)

_NEARLY_LINEAR = 2.0**-13  # tanh changes features that are scaled by this less than fp32's rounding does
_REMEDY = "--backbone-only writes the image tower alone"
_TEXTS = ("a photo of a cat.", "two dogs")


def add_text_side(folder: Path, side: TextSide, text_tower: TextTower, images: Tensor, features: Tensor) -> None:
    """Turn the export of an image tower into that of the whole model, which must embed as these weights do.

    `features` are the image tower's for `images`.
    """
    config = configuration(json.loads((folder / "config.json").read_text("utf-8")))
    arrays = side.tokenizer.encode(_TEXTS)
    tokens, mask = torch.from_numpy(arrays[TOKENS]).long(), torch.from_numpy(arrays[TOKEN_MASK]).long()
    ours = text_tower.embed_images(features), text_tower.embed_text(text_tower.text_features(tokens, mask))
    options = {} if side.config["model_type"] in UNMASKED_TOWERS else {"attention_mask": mask}
    try:
        with quiet():
            image_tower = declared(config).from_pretrained(folder)
            whole = _joined(image_tower, text_tower, side.width, features.shape[1])
            for file in folder.glob("model*.safetensors*"):
                file.rename(file.with_name(f"{file.name}.old"))  # the image tower's tensors are mapped from it
            whole.save_pretrained(folder)
            output = type(whole).from_pretrained(folder).eval()(input_ids=tokens, pixel_values=images, **options)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"transformers has no model that joins these two towers ({reason}). {_REMEDY}.") from None
    for file in folder.glob("*.old"):
        file.unlink()
    for mine, theirs in zip(ours, (output.image_embeds, output.text_embeds), strict=True):
        if difference := probe.describe_difference(mine, theirs, 1e-4):
            raise UserError(f"transformers would not give this model's embeddings: they {difference}. {_REMEDY}.")
    if side.loss == "siglip" and not hasattr(whole, "logit_bias"):
        log.info("%s has no bias. For a sigmoid, add %.4f to its logits.", type(whole).__name__, text_tower.logit_bias)
    tokenizer = side.tokenizer.library
    tokenizer.model_max_length = side.tokenizer.length
    tokenizer.save_pretrained(folder)


def _joined(image_tower: Any, text_tower: TextTower, width: int, image_width: int) -> Any:
    """Return the library's model of these two towers."""
    library: Any = transformers
    tower: Any = text_tower.tower
    kinds = image_tower.config.model_type, tower.config.model_type
    configs = {"vision_config": image_tower.config.to_dict(), "text_config": tower.config.to_dict()}
    text_projection = getattr(text_tower.text_projection, "weight", torch.eye(width))
    image_projection = getattr(text_tower.image_projection, "weight", torch.eye(image_width))
    if kinds == ("siglip_vision_model", "siglip_text_model"):
        configs["text_config"]["projection_size"] = width
        whole = library.SiglipModel(library.SiglipConfig(**configs))
        state = {name: text_projection @ t if name.startswith("head.") else t for name, t in tower.state_dict().items()}
        whole.text_model.load_state_dict(state)
        whole.vision_model.load_state_dict(image_tower.state_dict())
        whole.logit_bias.copy_(text_tower.logit_bias)
    else:
        if kinds == ("clip_vision_model", "clip_text_model"):
            whole = library.CLIPModel(library.CLIPConfig(**configs, projection_dim=width))
        else:
            pair = library.VisionTextDualEncoderConfig(**configs, projection_dim=width)
            whole = library.VisionTextDualEncoderModel(pair)
        whole.text_model.load_state_dict(tower.state_dict())
        whole.vision_model.load_state_dict(whole.vision_model.state_dict() | image_tower.state_dict())
        whole.text_projection.weight.copy_(text_projection)
        whole.visual_projection.weight.copy_(image_projection)
        _bypass_pooler(whole)
    whole.logit_scale.copy_(text_tower.logit_scale.reshape(whole.logit_scale.shape))
    return whole


def _bypass_pooler(whole: Any) -> None:
    """A dual encoder reads a ViT through a dense layer and a tanh. Make those pass the class token on as it is."""
    dense = getattr(getattr(whole.vision_model, "pooler", None), "dense", None)
    if isinstance(dense, nn.Linear):
        dense.weight.copy_(_NEARLY_LINEAR * torch.eye(len(dense.weight)))
        dense.bias.zero_()
        whole.visual_projection.weight.div_(_NEARLY_LINEAR)
