"""Logs a finished trial's weights as an MLflow model, and registers it, each once."""

import base64
import importlib.metadata
import io
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import mlflow.pyfunc
import numpy as np
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec
from PIL import Image

import vitrail
from vitrail.cluster import storage
from vitrail.jobs.tracking.client import every, uploading
from vitrail.jobs.tracking.layout import RunRecord
from vitrail.jobs.tracking.run_copy import KEY_TAG, RunCopy
from vitrail.model.families import FAMILIES
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import CARD_FILE, FORMAT

NAME = "model"
_MODEL_TAG, _REGISTERED_TAG = "vitrail.model_uri", "vitrail.registered"
_NEEDS = ("fsspec", "numpy", "pandas", "pillow", "safetensors", "torch")
_PACKING_SECONDS = 30


def log_model(copy: RunCopy, run: RunRecord, unity_catalog: bool) -> None:
    """Log the run's weights as an MLflow model and register it if asked, skipping whichever is done already."""
    to_register = run.register if not _is_registered(copy.tags, run.register) else None
    weights = run.weights
    if weights is None or (_MODEL_TAG in copy.tags and not to_register):
        return
    fs, path = storage.filesystem(weights)
    with uploading(storage.retry(weights, lambda: fs.du(path)), copy.answer, _PACKING_SECONDS):
        if _MODEL_TAG not in copy.tags:
            model = _find(copy) or copy.client.create_logged_model(copy.experiment, NAME, copy.id)
            if model.status != LoggedModelStatus.READY:
                _upload(copy, model, weights, unity_catalog)
            outputs = copy.client.get_run(copy.id).outputs
            if not (outputs and outputs.model_outputs):
                copy.client.log_outputs(copy.id, [LoggedModelOutput(model.model_id, 0)])
            copy.set_tags({_MODEL_TAG: model.model_uri})
        if to_register:
            copy.set_tags({_REGISTERED_TAG: f"{to_register}/{_register(copy, to_register, unity_catalog)}"})


def _is_registered(tags: Mapping[str, str], name: str | None) -> bool:
    return tags.get(_REGISTERED_TAG, "").rpartition("/")[0] == name


def _find(copy: RunCopy) -> LoggedModel | None:
    models = copy.client.search_logged_models([copy.experiment], f"source_run_id = '{copy.id}' AND name = '{NAME}'")
    return models[0] if models else None


def _upload(copy: RunCopy, model: LoggedModel, weights: str, unity_catalog: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, code, folder = Path(weights), Path(scratch, "vitrail"), Path(scratch, NAME)
        if storage.is_remote(weights):
            source, (fs, path) = Path(scratch, "weights"), storage.filesystem(weights)
            storage.retry(weights, lambda: fs.get(f"{path}/", f"{source}/", recursive=True))
        # The model carries the code that reads it, so it loads where Vitrail is absent or of another version.
        shutil.copytree(Path(vitrail.__file__).parent, code, ignore=_all_but_python)
        card = Card.from_dict(storage.read_json(str(source / CARD_FILE), FORMAT))
        architecture = card.architecture
        library = None if architecture.factory else FAMILIES[architecture.family].library
        needs = (*_NEEDS, library, "torchvision") if library else _NEEDS
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module="vitrail.jobs.tracking.classifier",
            data_path=str(source),
            code_paths=[str(code)],
            pip_requirements=[f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in needs],
            signature=_signature(architecture.classes, unity_catalog),
            metadata={"thresholds": list(card.thresholds)} if card.thresholds else None,
            input_example=_example(),
            mlflow_model=Model(run_id=copy.id, model_id=model.model_id),
        )
        copy.client.log_model_artifacts(model.model_id, str(folder))
    copy.client.finalize_logged_model(model.model_id, LoggedModelStatus.READY)


def _signature(classes: int, with_inputs: bool) -> ModelSignature:
    """Return the model's signature. Its outputs are probabilities, or the features of a network with no head.

    MLflow enforces a schema of inputs, and none admits both files and arrays. So it is given only where required.
    """
    outputs = Schema([TensorSpec(np.dtype("float32"), (-1, classes or -1))])
    return ModelSignature(Schema([ColSpec("string")]) if with_inputs else None, outputs)


def _example() -> list[str]:
    """Return a made-up picture as the example input, since a user's data does not belong in a registry."""
    file = io.BytesIO()
    Image.linear_gradient("L").resize((32, 32)).save(file, "PNG")
    return [base64.b64encode(file.getvalue()).decode()]


def _all_but_python(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not (name.endswith(".py") or Path(folder, name, "__init__.py").exists())]


def _register(copy: RunCopy, name: str, unity_catalog: bool) -> str:
    """Register the trial's model and return its version. It gets one, however many copies of its output exist."""
    for run in every(copy.client.search_runs, [copy.experiment], f"tags.`{KEY_TAG}` = '{copy.tags[KEY_TAG]}'"):
        if _is_registered(run.data.tags, name):
            return str(run.data.tags[_REGISTERED_TAG].rpartition("/")[2])
    try:
        copy.client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    query = f"name = '{name}'" if unity_catalog else f"run_id = '{copy.id}'"  # Unity Catalog searches by name alone
    for version in every(copy.client.search_model_versions, query):
        if (version.name, version.run_id) == (name, copy.id):
            return str(version.version)
    uri = copy.tags[_MODEL_TAG]
    return str(copy.client.create_model_version(name, uri, copy.id, model_id=uri.rpartition("/")[2]).version)
