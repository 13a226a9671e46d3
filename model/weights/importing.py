"""Makes a folder of weights from a PyTorch state dictionary of one of timm's architectures."""

import pickle
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor

from vitrail.cluster import storage
from vitrail.errors import UserError, counted, nearest
from vitrail.model.weights import destination
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats.timm_models import untie_state
from vitrail.model.weights.store import open_weights
from vitrail.pipeline.sources.account import some

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")  # of DataParallel, torch.compile and Lightning


def import_weights(
    file: str, folder: str, model: str, stated: Mapping[str, Any], class_names: Sequence[str] | None
) -> Card:
    """Write the tensors in `file` as timm's folder for `model`, and return its card.

    `stated` may give `size`, `mean` and `std`. The rest of the preprocessing is timm's for that name.
    """
    name = model.removeprefix("timm/")
    settings = _settings_of(model)
    tensors = _unwrapped(_load(file), storage.redact(file))
    classifier = settings.classifier if isinstance(settings.classifier, str) else (settings.classifier or [""])[0]
    head, stem = tensors.get(f"{classifier}.weight"), tensors.get(f"{settings.first_conv}.weight")
    classes = 0 if head is None else len(head)
    channels = 1 if stem is not None and stem.ndim == 4 and stem.shape[1] == 1 else 3
    if class_names and len(class_names) != classes:
        raise UserError(f"--classes has {counted(len(class_names), 'name')}, and the head has {classes} outputs.")
    size = stated.get("size") or settings.input_size[1:]
    arguments: dict[str, Any] = {"in_chans": 1} if channels == 1 else {}
    if settings.fixed_input_size and "size" in stated:
        arguments["img_size"] = list(size)
    network = timm.create_model(name, num_classes=classes, **arguments)
    _fill(network, tensors, f"{storage.redact(file)} does not fit {model}")

    preprocessing: dict[str, Any] = {"input_size": (channels, *size)}
    for key in ("mean", "std"):
        values = list(stated.get(key) or getattr(settings, key))
        if channels == 1 and len(set(values)) > 1:
            raise UserError(f"The network takes one channel. Give --{key} the one number that it was trained with.")
        preprocessing[key] = tuple(values[:1] * channels if len(set(values)) == 1 else values)
    untie_state(network)
    with tempfile.TemporaryDirectory() as draft:
        extra = {"label_names": list(class_names)} if class_names else {}
        timm.models.save_for_hf(network, draft, extra, arguments, safe_serialization=True, data_config=preprocessing)
        card = open_weights(draft).card
        destination.publish(Path(draft), folder)
    return card


def _settings_of(model: str) -> Any:
    """Return timm's `pretrained_cfg` for an architecture, which may have the tag of some weights."""
    name = model.removeprefix("timm/")
    if name == model or not timm.is_model(name):
        known = [f"timm/{each}" for each in timm.list_models()]
        raise UserError(f"--model is timm/<architecture>, and not `{model}`. {nearest(f'timm/{name}', known)[:200]}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise UserError(f"--model: {error}") from None


def _load(file: str) -> object:
    shown = storage.redact(file)
    if not storage.exists(file):
        raise UserError(f"{shown}: no such file.")
    try:
        if file.endswith(".safetensors"):
            return safetensors.torch.load(storage.read(file))
        with storage.open_file(file) as stream:
            return torch.load(stream, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        holds = f"holds a {needed[1]}, and loading that could run code" if needed else "is no file of plain tensors"
        raise UserError(
            f"{shown} {holds}. Where you trust it, load it yourself and save only the tensors: "
            "torch.save(model.state_dict(), FILE)."
        ) from None
    except (RuntimeError, EOFError, ValueError, KeyError, IndexError, OSError, safetensors.SafetensorError) as error:
        reason = " ".join(str(error).split()).partition(". ")[0][:200] or "it ends too soon"
        raise UserError(f"{shown} cannot be read as a state dictionary: {reason}.") from None


def _unwrapped(content: object, shown: str) -> dict[str, Tensor]:
    """Return the tensors within the usual wrappings, without a prefix that all their names have."""
    while isinstance(content, Mapping) and (inner := [k for k in _WRAPPERS if isinstance(content.get(k), Mapping)]):
        content = content[inner[0]]
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        found = f"the keys {some(list(map(str, content)))}" if isinstance(content, Mapping) else type(content).__name__
        raise UserError(f"{shown} holds {found}, and no tensors at its top or under {some(_WRAPPERS[:3])}.")
    tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    while shared := [prefix for prefix in _PREFIXES if all(key.startswith(prefix) for key in tensors)]:
        tensors = {key.removeprefix(shared[0]): value for key, value in tensors.items()}
    return tensors


def _fill(network: torch.nn.Module, tensors: dict[str, Tensor], misfit: str) -> None:
    """Load the tensors, or raise UserError with the keys that differ."""
    own, buffers = network.state_dict(), dict(network.named_buffers())
    missing = [key for key in own if key not in tensors and not key.endswith("num_batches_tracked")]
    unexpected = [key for key in tensors if key not in own and key not in buffers]  # timm works some out again
    other_shapes = [
        f"{key} is {list(tensors[key].shape)} and not {list(own[key].shape)}"
        for key in own
        if key in tensors and tensors[key].shape != own[key].shape
    ]
    groups = {"Missing": missing, "Not in the network": unexpected, "Other shapes": other_shapes}
    if problems := [f"{title}: {some(keys, most=8)}." for title, keys in groups.items() if keys]:
        if any("pos" in problem for problem in other_shapes):
            problems.append("If it was trained at another size, give --resolution.")
        raise UserError("\n  ".join([f"{misfit}.", *problems]))
    network.load_state_dict({key: tensors.get(key, value) for key, value in own.items()})
