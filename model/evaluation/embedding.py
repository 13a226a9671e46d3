"""Images and texts in the space that image-text weights compare them in. Every worker must call these alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vitrail.model.evaluation.prompts import texts_for
from vitrail.model.training.parallel import Replica
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS, Tokenizer
from vitrail.pipeline.loading.transfer import send


class Embedder:
    """Runs the `TextTower` of a replica, on at most `pass_size` texts at a time. `on_pass` is called before each."""

    def __init__(self, replica: Replica, tokenizer: Tokenizer, pass_size: int, on_pass: Callable[[], None]) -> None:
        self._replica, self._tokenizer, self._pass_size, self._on_pass = replica, tokenizer, pass_size, on_pass
        self._modules: Any = replica.model.aux_modules

    def images(self, features: Tensor) -> Tensor:
        """Return unit vectors [n, width], from the image tower's features."""
        return self._run(self._modules.embed_images, features)

    def tokens(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return unit vectors [n, width] for tokenised texts, in one pass."""
        return self._run(lambda: self._modules.embed_text(self._modules.text_features(tokens, mask)))

    def texts(self, texts: Sequence[str]) -> Tensor:
        """Return unit vectors [len(texts), width]. Workers may give different texts, and different numbers of them."""
        world, size, parts = self._replica.world, self._pass_size, []
        most = max(world.all_gather(len(texts)))
        for start in range(0, max(1, most), size):
            self._on_pass()
            arrays = self._tokenizer.encode(texts[start : start + size] or [""])
            parts.append(self.tokens(send(arrays[TOKENS], world.device), send(arrays[TOKEN_MASK], world.device)))
        return torch.cat(parts)[: len(texts)]

    def classes(self, names: Sequence[str], prompts: Sequence[str]) -> Tensor:
        """Return [classes, width]: the normalised mean of each class's prompts. The workers share the classes out."""
        world = self._replica.world
        share, group = math.ceil(len(names) / world.size), max(1, 16 * self._pass_size // len(prompts))
        own, parts = names[world.rank * share : (world.rank + 1) * share], []
        for start in range(0, share, group):
            embeddings = self.texts([text for name in own[start : start + group] for text in texts_for(name, prompts)])
            means = embeddings.view(-1, len(prompts), embeddings.shape[1]).mean(1)
            parts.append(functional.normalize(means).cpu().numpy())
        return send(np.concatenate(world.all_gather(np.concatenate(parts))), world.device)

    def scale_and_bias(self) -> Tensor:
        """Return [2]: what turns a cosine into a logit."""
        return self._run(lambda: torch.cat([self._modules.logit_scale.exp(), self._modules.logit_bias]).float())

    @torch.no_grad()
    def _run(self, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        with self._replica.autocast():
            result: Tensor = self._replica.model(compute, *inputs)
        return result
