"""Captions as a text model takes them. The tokenizer is transformers' own, made from the files that it was saved as."""

import functools
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOKENS, TOKEN_MASK = "tokens", "token_mask"
_loaded: dict[str, Any] = {}  # by digest


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer's files by name, and the length that every text is cut or padded to. It needs no disk or hub."""

    files: Mapping[str, bytes] = field(repr=False, hash=False)
    length: int

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 of the files."""
        parts = [(name, hashlib.sha256(self.files[name]).hexdigest()) for name in sorted(self.files)]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    @property
    def library(self) -> Any:
        """The tokenizer of transformers, which each process loads once."""
        if self.digest not in _loaded:
            _loaded[self.digest] = _load(self.files)
        return _loaded[self.digest]

    def encode(self, texts: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Return `tokens`, int32 [n, length], and `token_mask`, which is false for the padding at their end."""
        tokenizer = self.library
        padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        tokens = np.full((len(texts), self.length), padding or 0, np.int32)
        mask = np.zeros(tokens.shape, bool)
        if texts:
            options = {"truncation": True, "max_length": self.length, "return_attention_mask": False}
            for row, ids in enumerate(tokenizer(list(texts), **options)["input_ids"]):
                tokens[row, : len(ids)], mask[row, : len(ids)] = ids, True
        return {TOKENS: tokens, TOKEN_MASK: mask}

    def decode(self, tokens: NDArray[Any]) -> list[str]:
        """Return the text that each row of tokens stands for."""
        return [self.library.decode(row, skip_special_tokens=True) for row in tokens.tolist()]


def _load(files: Mapping[str, bytes]) -> Any:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
