"""The caption that each row of a chunk gets. Its bytes come from the read that brings the image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.fields.tokens import TOKEN_MASK, Tokenizer
from vitrail.pipeline.sources.captions import CaptionField


class CaptionRows:
    """Collects a caption for each row. Of a sample's several captions, the row's number in [0, 1) picks one."""

    def __init__(self, draws: NDArray[np.float64]) -> None:
        self._draws: list[float] = draws.tolist()
        self._texts = [""] * len(draws)

    def add(self, rows: range, field: CaptionField, data: bytes) -> str | None:
        """Give these rows the captions in a member's bytes. Return what is wrong with it, if anything."""
        try:
            captions = field.parse(data)
        except ValueError as error:
            return str(error)
        for row in rows:
            self._texts[row] = captions[int(self._draws[row] * len(captions))]
        return None

    def arrays(self, tokenizer: Tokenizer) -> dict[str, NDArray[Any]]:
        """Return the rows' `tokens` and `token_mask`. The mask is all false where there is no caption."""
        arrays = tokenizer.encode(self._texts)
        arrays[TOKEN_MASK][[not text for text in self._texts]] = False
        return arrays
