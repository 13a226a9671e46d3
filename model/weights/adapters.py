"""A folder that peft saved, as weights: peft merges it into its base model, once on each machine."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.weights.formats import files

SETTINGS_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

Locate = Callable[[str], tuple[str, str | None]]  # from a location to its file of tensors and its commit


def merged_tensors(folder: str, locate: Locate) -> tuple[str, str | None]:
    """Return the file of the merged model's tensors in this machine's cache, and the base model's commit."""
    names, shown = storage.names(folder), storage.redact(folder)
    if TENSOR_FILE not in names:
        raise UserError(f"{shown} holds a peft adapter with no {TENSOR_FILE}. Save it again as safetensors.")
    base_file, revision = locate(_base_location(folder, files.read_config(storage.join(folder, SETTINGS_FILE))))
    base = base_file.rpartition("/")[0]
    own = {
        name: storage.read(storage.join(folder, name)) for name in names if name.endswith(("config.json", TENSOR_FILE))
    }
    inherited = {
        name: storage.read(storage.join(base, name)) for name in storage.names(base) if name.endswith("config.json")
    }
    if own.keys() & _PROCESSOR_FILES:
        inherited = {name: data for name, data in inherited.items() if name not in _PROCESSOR_FILES}
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in (inherited | own).items()}
    name = hashlib.sha256(repr((files.read_header(base_file).digest(), sorted(digests.items()))).encode()).hexdigest()
    result = storage.cache_folder() / f"merged-{name[:32]}"
    if not result.exists():
        with tempfile.TemporaryDirectory(dir=result.parent) as scratch:
            for file, data in (inherited | own).items():
                Path(scratch, file).write_bytes(data)
            _merge(Path(scratch), files.read_header(base_file), shown)
            for file in (inherited | own).keys() & _PROCESSOR_FILES:
                shutil.copy(Path(scratch, file), Path(scratch, "merged"))
            try:
                os.rename(Path(scratch, "merged"), result)
            except OSError:
                if not result.exists():  # else another process has just done the same
                    raise
    return str(result / "model.safetensors"), revision


def _base_location(folder: str, settings: dict[str, Any]) -> str:
    base = settings.get("base_model_name_or_path")
    if not base:
        raise UserError(
            f"{storage.redact(folder)} holds a peft adapter that names no base model. Give its folder or its name on "
            f"the hub as `base_model_name_or_path` in {SETTINGS_FILE}. It must be a transformers model."
        )
    places = [storage.resolve(base)]
    if not (storage.is_remote(base) or base.startswith("/")):
        places.insert(0, storage.join(folder.rpartition("/")[0], base))  # as from the folder that the script ran in
    on_hub = f"hf://{base}" + (f"@{settings['revision']}" if settings.get("revision") else "")
    return next(filter(storage.exists, places), places[-1] if base.startswith(("/", ".")) else on_hub)


def _merge(folder: Path, base: files.TensorShapes, shown: str) -> None:
    """Save the merged model in `folder`/merged. It is merged in float64, so that every machine gets the same bytes."""
    import peft
    import torch
    import transformers

    from vitrail.model.families.external.transformers import CLASSIFIERS, configuration, declared, quiet

    adapter = files.read_header(str(folder / TENSOR_FILE))
    stated = files.read_config(str(folder / "config.json"))
    config, heads = configuration(stated), [shape for key, shape in adapter.items() if ".classifier." in key]
    model_class = declared(config)
    saved_from = (files.read_config(str(folder / SETTINGS_FILE)).get("auto_mapping") or {}).get("base_model_class", "")
    if heads and config.model_type in CLASSIFIERS:
        names = CLASSIFIERS[config.model_type]
        model_class = getattr(transformers, names if isinstance(names, str) else names[0])
    elif saved_from.endswith("Model") and hasattr(transformers, saved_from):
        model_class = getattr(transformers, saved_from)
    config.num_labels = heads[0][0] if heads else len(stated.get("id2label") or range(2))
    if len(stated.get("id2label") or ()) == config.num_labels:
        config.id2label = {int(number): name for number, name in stated["id2label"].items()}
    with quiet(), files.tensor_reader(base) as read, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tensors = {key: read(key) for key in base}
        options = {"dtype": torch.float64, "ignore_mismatched_sizes": True, "output_loading_info": True}
        model, report = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
        if not heads and any("classifier" in key for key in report["missing_keys"]):
            raise UserError(
                f"{shown}: neither the adapter nor its base has the classifier. Save it with `modules_to_save`."
            )
        try:
            adapted = peft.PeftModel(model, peft.PeftConfig.from_pretrained(str(folder)))
            unexpected = adapted.load_adapter(str(folder), "default", torch_device="cpu").unexpected_keys
            merged = adapted.merge_and_unload()
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"peft cannot merge {shown} into its base: {' '.join(str(error).split())[:300]}") from None
        if unexpected:
            raise UserError(f"{shown} does not fit its base model, which has no place for {unexpected[0]}.")
        merged.float().save_pretrained(folder / "merged", max_shard_size="1000GB")
