"""Any network as an ONNX graph, with its normalisation inside and a free batch size."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from vitrail.cluster.errors import UserError
from vitrail.model.families.backbone import Backbone
from vitrail.model.weights.card import Card

FILE = "model.onnx"


class _Graph(nn.Module):
    def __init__(self, backbone: Backbone, card: Card) -> None:
        super().__init__()
        self.backbone = backbone
        self.mean, self.std = (nn.Buffer(torch.tensor(values)[:, None, None]) for values in (card.mean, card.std))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, logits = self.backbone.outputs((images - self.mean) / self.std)
        return (logits, features) if self.backbone.architecture.classes else (features,)


def write(backbone: Backbone, card: Card, folder: Path) -> None:
    """Past ONNX's limit of 2 GB, the tensors go to `model.onnx.data`."""
    a = card.architecture
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # the exporter's, about its own insides
            program = torch.onnx.export(
                _Graph(backbone, card).eval(),
                (torch.rand(2, 3, a.resolution, a.resolution),),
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
