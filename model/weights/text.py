"""Opening the text side of image-text weights, and a text model that a job names. Only stages that read text do so."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.families import sizes
from vitrail.model.weights import store
from vitrail.model.weights.formats import files, hub
from vitrail.model.weights.formats.layout import describing
from vitrail.model.weights.outside import CONFIG_FILE
from vitrail.model.weights.store import Weights
from vitrail.model.weights.text_side import TOKENIZER_FILES, TextSide
from vitrail.pipeline.fields.tokens import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.model.families.external.text_tower import TextTower

NO_TEXT_TOWER = "has no text tower. Give CLIP's or SigLIP's weights, or those of a stage with `objective: siglip`"


def text_side_of(weights: Weights) -> TextSide | None:
    """Return the text side of our own weights or of transformers' CLIP, SigLIP or dual encoder. Others have none."""
    stored = files.read_header(store.find_tensors(weights.location, weights.revision)[0])
    folder = stored.file.rpartition("/")[0]
    if storage.exists(storage.join(folder, store.CARD_FILE)):
        described = store.read_card(storage.join(folder, store.CARD_FILE)).get("text")
        return TextSide.read(described, folder) if described else None
    if "logit_scale" not in stored or not storage.exists(storage.join(folder, CONFIG_FILE)):
        return None

    from vitrail.model.weights.formats import text_models

    config = files.read_config(storage.join(folder, CONFIG_FILE))
    if not text_models.is_pair(config, stored):
        return None
    if weights.revision:
        folder = str(hub.snapshot(weights.location, weights.revision, TOKENIZER_FILES))
    with describing(stored):
        return text_models.read_pair(stored, config, folder, sizes(weights.card.architecture).features)


def new_text_tower(side: TextSide, image_width: int) -> "TextTower":
    """Return the modules that a text side describes, with values from torch's generator."""
    from vitrail.model.families.external.text_tower import TextTower

    return TextTower(side.config, image_width, side.width, side.projects_images, side.projects_text)


def text_tensors(weights: Weights, side: TextSide) -> dict[str, "Tensor"]:
    """Return the state dict of the `TextTower` of weights that have this text side."""
    if weights.card.objective:
        return dict(weights.objective_tensors())

    from vitrail.model.weights.formats import text_models

    return text_models.pair_tensors(weights.verified_header(), side)


def load_text_tower(weights: Weights, side: TextSide) -> "TextTower":
    """Return the text side of these weights on the CPU, for inference."""
    tower = new_text_tower(side, sizes(weights.card.architecture).features)
    tower.load_state_dict(text_tensors(weights, side))
    return tower.requires_grad_(False).eval()


@dataclass(frozen=True)
class TextModel:
    """A handle on a text model of transformers, or on the text tower of its CLIP or SigLIP."""

    location: str
    revision: str | None  # the commit, for hf://
    config: Mapping[str, Any] = field(hash=False)
    tokenizer: Tokenizer
    positions: int  # the most tokens that it takes
    digest: str | None  # SHA-256 of its tensors; None if they are not wanted

    def tensors(self) -> dict[str, "Tensor"]:
        """Return the tower's state dict, less a pooler that was never trained."""
        from vitrail.model.weights.formats import text_models

        stored = files.read_header(store.find_tensors(self.location, self.revision)[0])
        if stored.digest(trusting=False) != self.digest:
            raise UserError(f"{stored.file} is damaged or was changed: its SHA-256 is no longer {self.digest}.")
        return text_models.tower_tensors(stored, self.config)


def open_text_model(location: str, with_tensors: bool, revision: str | None = None) -> TextModel:
    """Check the text model in a folder of transformers' or at hf://org/name, and return a handle on it."""
    from vitrail.model.weights.formats import text_models

    folder = location
    if location.startswith("hf://"):
        snapshot = hub.snapshot(location, revision, (CONFIG_FILE, *TOKENIZER_FILES))
        folder, revision = str(snapshot), snapshot.name
    config_file = storage.join(folder, CONFIG_FILE)
    if not storage.exists(config_file):
        raise UserError(
            f"objective.text: {storage.redact(location)} has no {CONFIG_FILE}. Give hf://org/name, or a folder that "
            "transformers or `vitrail export` saved, as ./folder."
        )
    config = files.read_config(config_file)
    with describing(files.TensorShapes(config_file, {})):
        tower = text_models.tower_config(config, folder)
        tokenizer = text_models.read_tokenizer(folder, config, tower)
    digest = files.read_header(store.find_tensors(location, revision)[0]).digest() if with_tensors else None
    return TextModel(location, revision, tower, tokenizer, text_models.positions_of(tower), digest)
