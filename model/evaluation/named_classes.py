"""A classifier made of image-text weights and some class names, for use in one process."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.evaluation.prompts import DEFAULT_PROMPTS, check_prompt, texts_for
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.external.text_tower import TextTower
from vitrail.model.families.networks import assemble
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.model.weights.text import NO_TEXT_TOWER, load_text_tower, text_side_of
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS


class _Classifier(nn.Module):
    def __init__(self, backbone: Backbone, text_tower: TextTower, classes: Tensor) -> None:
        super().__init__()
        self.backbone, self.text_tower, self._classes = backbone, text_tower, classes

    def forward(self, images: Tensor) -> Tensor:
        embeddings = self.text_tower.embed_images(self.backbone.features(images))
        return self.text_tower.logit_scale.exp() * embeddings @ self._classes.T


@torch.no_grad()
def classifier_for(weights: Weights, names: Sequence[str], prompts: Sequence[str]) -> tuple[nn.Module, Card]:
    """Return a network from images to these classes' logits, and the card by which to run it."""
    if not (side := text_side_of(weights)):
        raise UserError(f"{storage.redact(weights.location)} {NO_TEXT_TOWER}. Or leave out --classes.")
    try:
        prompts = list(map(check_prompt, prompts or DEFAULT_PROMPTS))
    except ValueError as error:
        raise UserError(f"--prompt: {error}.") from None
    a, text_tower, classes = weights.card.architecture, load_text_tower(weights, side), []
    for name in names:
        arrays = side.tokenizer.encode(texts_for(name, prompts))
        features = text_tower.text_features(torch.from_numpy(arrays[TOKENS]), torch.from_numpy(arrays[TOKEN_MASK]))
        classes.append(text_tower.embed_text(features).mean(0))
    backbone = assemble(a, weights.adapted_to(a, new_head=False))
    with_head = dataclasses.replace(a, classes=len(names))
    card = dataclasses.replace(weights.card, architecture=with_head, class_names=tuple(names), loss="softmax")
    return _Classifier(backbone, text_tower, functional.normalize(torch.stack(classes))), card
