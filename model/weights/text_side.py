"""The description of what image-text weights have beside their image tower: a text tower, projections, a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.fields.tokens import Tokenizer

TOKENIZER_FOLDER = "tokenizer"  # in a folder of our weights
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("spiece.model", "spm.model", "sentencepiece.bpe.model", "tokenizer.model"),
)


@dataclass(frozen=True)
class TextSide:
    """All but the tensors that it takes to embed a text, and to compare it with an image's features."""

    config: Mapping[str, Any] = field(hash=False)  # the config.json of a text model of transformers
    tokenizer: Tokenizer
    loss: str  # siglip or clip: the one that its scale and bias were learnt with
    width: int  # of both embeddings
    projects_images: bool  # whether a linear layer follows the tower
    projects_text: bool

    def to_dict(self) -> dict[str, Any]:
        """Return it as it is stored in `model.json`. The tokenizer's files lie in a folder beside that."""
        tokenizer = {"files": sorted(self.tokenizer.files), "sha256": self.tokenizer.digest}
        return vars(self) | {"config": dict(self.config), "tokenizer": tokenizer | {"length": self.tokenizer.length}}

    @classmethod
    def read(cls, stored: Mapping[str, Any], folder: str) -> "TextSide":
        """Return what `to_dict` and `save_tokenizer` stored in a folder of weights."""
        described, location = stored["tokenizer"], storage.join(folder, TOKENIZER_FOLDER)
        present = [name for name in storage.names(location) if name in described["files"]]
        tokenizer = Tokenizer(
            {name: storage.read(storage.join(location, name)) for name in present}, described["length"]
        )
        if tokenizer.digest != described["sha256"]:
            raise UserError(f"{storage.redact(location)} is missing, damaged or changed. Copy the whole weights again.")
        rest: dict[str, Any] = {**stored, "tokenizer": tokenizer}
        return cls(**rest)

    def save_tokenizer(self, folder: str) -> None:
        """Write the tokenizer's files into a folder of weights."""
        for name, content in self.tokenizer.files.items():
            storage.write(storage.join(folder, TOKENIZER_FOLDER, name), content)
