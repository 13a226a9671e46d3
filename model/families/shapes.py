"""The name and shape of every tensor of a built-in network, with no torch. Stored weights use these names."""

from vitrail.model.families.architecture import Architecture

Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(a: Architecture) -> Shapes:
    body = _resnet(a) if a.family == "resnet" else _transformer(a)
    pre_logits = _linear("pre_logits", a.features, a.features) if a.pre_logits else {}
    return body | pre_logits | _linear("head", a.features, a.classes)


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _transformer(a: Architecture) -> Shapes:
    shapes: Shapes = {}
    if a.pool == "token":
        shapes["class_token"] = (1, 1, a.width)
    if a.positions == "learned":
        shapes["positions"] = (1, a.tokens, a.width)
    if a.family == "hybrid":
        shapes |= _stem(a)
    side = a.patch_size // a.stem_stride
    shapes |= {"embedding.weight": (a.width, a.stem_channels, side, side), "embedding.bias": (a.width,)}
    for i in range(a.depth):
        shapes |= _norm(f"blocks.{i}.norm1", a.width)
        shapes |= _linear(f"blocks.{i}.attention.qkv", a.width, 3 * a.width)
        shapes |= _linear(f"blocks.{i}.attention.out", a.width, a.width)
        shapes |= _norm(f"blocks.{i}.norm2", a.width)
        shapes |= _linear(f"blocks.{i}.mlp.hidden", a.width, a.mlp)
        shapes |= _linear(f"blocks.{i}.mlp.out", a.mlp, a.width)
    return shapes | _norm("norm", a.width)


def _convolutions(unit: str, inputs: int, middle: int) -> Shapes:
    shapes: Shapes = {
        f"{unit}.conv1.weight": (middle, inputs, 1, 1),
        f"{unit}.conv2.weight": (middle, middle, 3, 3),
        f"{unit}.conv3.weight": (4 * middle, middle, 1, 1),
    }
    if inputs != 4 * middle:
        shapes[f"{unit}.shortcut.weight"] = (4 * middle, inputs, 1, 1)
    return shapes


def _resnet(a: Architecture) -> Shapes:
    shapes: Shapes = {"root.weight": (a.stem_width, 3, 7, 7)}
    for i, (inputs, middle, _) in enumerate(a.units()):
        shapes |= _convolutions(f"blocks.{i}", inputs, middle)
        for number, width in enumerate((inputs, middle, middle), 1):
            shapes |= _norm(f"blocks.{i}.norm{number}", width)
    return shapes | _norm("norm", a.stem_channels)


def _stem(a: Architecture) -> Shapes:
    shapes: Shapes = {"stem.root.weight": (a.stem_width, 3, 7, 7), **_norm("stem.norm", a.stem_width)}
    for i, (inputs, middle, _) in enumerate(a.units()):
        shapes |= _convolutions(f"stem.units.{i}", inputs, middle)
        for number, width in enumerate((middle, middle, 4 * middle), 1):
            shapes |= _norm(f"stem.units.{i}.norm{number}", width)
        if inputs != 4 * middle:
            shapes |= _norm(f"stem.units.{i}.shortcut_norm", 4 * middle)
    return shapes
