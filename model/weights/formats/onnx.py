"""Any network as an ONNX graph, with its normalisation inside and a free batch size."""

import json
import logging
import pprint
import re
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.backbone import Backbone
from vitrail.model.weights import preprocess
from vitrail.model.weights.card import Card

FILE = "model.onnx"
PREPROCESS_FILE = "preprocess.py"


class _Graph(nn.Module):
    def __init__(self, backbone: Backbone, card: Card) -> None:
        super().__init__()
        self.backbone = backbone
        self.mean, self.std = (nn.Buffer(torch.tensor(values)[:, None, None]) for values in (card.mean, card.std))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, logits = self.backbone.outputs((images - self.mean) / self.std)
        return (logits, features) if self.backbone.architecture.classes else (features,)


def write(backbone: Backbone, card: Card, folder: Path) -> None:
    """Write the graph and its `preprocess.py`. Past ONNX's limit of 2 GB, the tensors go to `model.onnx.data`."""
    a = card.architecture
    for module in backbone.modules():
        # torch cannot trace a reshape of the fused attention's output, which some of transformers' models make.
        if callable(set_attention := getattr(module, "set_attn_implementation", None)):
            set_attention("eager")
        if getattr(module, "fused_attn", False):  # timm's, which the exporter takes only with four axes
            vars(module)["fused_attn"] = False
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # the exporter's, about its own insides
            program = torch.onnx.export(
                _Graph(backbone, card).eval(),
                (torch.rand(2, 3, *a.size),),
                input_names=["images"],
                output_names=["logits", "features"][not a.classes :],
                dynamic_shapes=({0: torch.export.Dim("n")},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot write {a.name} as ONNX: {cause}. Use another --format.") from None
    assert program
    if isinstance(program.model.graph.inputs[0].shape[0], int):  # type: ignore[index]
        raise UserError(f"The code of {a.name} fixes the batch size of an ONNX graph. Use another --format.")
    described = {key: value for key, value in card.to_dict().items() if key != "architecture"}
    program.model.metadata_props["vitrail"] = json.dumps({"format": 1, **described})
    program.save(folder / FILE)
    _check_graph(folder / FILE, a.name)
    (folder / PREPROCESS_FILE).write_text(preprocess_source(card), "utf-8")


def _check_graph(file: Path, name: str) -> None:
    """Raise UserError if the exporter has written a graph that no runtime would load."""
    import onnx

    try:
        onnx.checker.check_model(file)
    except onnx.checker.ValidationError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"torch writes {name} as an invalid ONNX graph: {cause}. Use another --format.") from None


def preprocess_source(card: Card) -> str:
    """Return the text of `weights/preprocess.py`, with its constants set for these weights."""
    classes = card.architecture.classes
    names = list(card.class_names or map(str, range(classes))) if classes else []
    constants = {
        "HEIGHT": card.architecture.size[0],
        "WIDTH": card.architecture.size[1],
        "RESIZE": card.resize,
        "CROP_SHARE": card.share,
        "INTERPOLATION": card.interpolation,
        "BIT_DEPTH": card.bit_depth,
        "LOSS": card.loss,
        "CLASS_NAMES": names,
        "THRESHOLDS": list(card.thresholds),
    }
    assignment = re.compile(rf"^({'|'.join(constants)})\b.*? = \S+", re.MULTILINE)
    source = Path(preprocess.__file__).read_text("utf-8")
    return assignment.sub(lambda match: f"{match[1]} = {pprint.pformat(constants[match[1]], width=1000)}", source)
