"""Small networks of every kind, with weights random enough that a misplaced tensor changes the logits."""

import torch

from vitrail.model.cost import training_work
from vitrail.model.families import describe, tensor_shapes
from vitrail.model.families.networks import assemble
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.training.setup import Setup
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import save_weights
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop

TRANSFORMER = {"width": 32, "depth": 2, "heads": 4, "mlp": 48}
MINIATURES = {
    "vit": ("ViT-Ti/4", TRANSFORMER),
    "vit-pre-logits": ("ViT-Ti/4", {**TRANSFORMER, "pre_logits": True}),
    "vit-mean-sincos": ("ViT-Ti/4", {**TRANSFORMER, "pool": "mean", "positions": "sincos"}),
    "resnet": ("R26x1", {"stages": [1, 2], "stem_width": 16}),
    "hybrid": ("R26+ViT-Ti/8", {**TRANSFORMER, "stages": [2, 1], "stem_width": 16}),
}


def miniature(kind, **settings):
    name, overrides = MINIATURES[kind]
    return describe(name, **{"classes": 5, "resolution": 32, **overrides, **settings})


def random_tensor(name, shape, generator):
    values = torch.randn(shape, generator=generator)
    if name.endswith("weight"):
        return 1 + 0.2 * values if len(shape) == 1 else values * values[0].numel() ** -0.5
    return 0.3 * values


def random_network(architecture):
    generator = torch.Generator().manual_seed(0)
    tensors = [(name, random_tensor(name, shape, generator)) for name, shape in tensor_shapes(architecture).items()]
    return assemble(architecture, tensors).eval()


def randomised(network):
    """Someone else's network, with every tensor drawn afresh."""
    generator = torch.Generator().manual_seed(1)
    network.load_state_dict({name: random_tensor(name, t.shape, generator) for name, t in network.state_dict().items()})
    return network.eval()


def saved(folder, architecture, **card):
    """Save a random network in `folder`, and return it."""
    network = random_network(architecture)
    save_weights(str(folder), Card(architecture, **card), network.state_dict())
    return network


def images(side=32, count=3):
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(2))


def assert_same_logits(ours, theirs, tolerance=1e-4):
    assert ours.std() > 0.05
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def classifying(architecture):
    """Return the setup of a stage that trains this network on labels."""
    return Setup(architecture, Classification(), one_view(architecture.resolution, Crop("none")))


def training_cost(architecture):
    return training_work(classifying(architecture)).trained
