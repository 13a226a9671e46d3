"""The authors' files. Each is made here from their naming scheme, and timm reads the same file."""

from functools import partial

import numpy as np
import pytest
import torch
from timm.layers import StdConv2d
from timm.models import resnetv2, vision_transformer, vision_transformer_hybrid

import vitrail.model
from tests.model.miniatures import assert_same_logits, images
from vitrail.errors import UserError
from vitrail.model.weights.store import open_weights

WIDTH, HEADS, MLP, DEPTH, CLASSES = 32, 4, 64, 2, 5
ATTENTION = "Transformer/encoderblock_1/MultiHeadDotProductAttention_1"


class Arrays(dict):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def draw(self, key, shape, deviation, mean=0):
        self[key] = self.generator.normal(mean, deviation, shape).astype(np.float32)

    def kernel(self, layer, inputs, outputs, bias=True):
        self.draw(f"{layer}/kernel", inputs + outputs, np.prod(inputs) ** -0.5)
        if bias:
            self.draw(f"{layer}/bias", outputs, 0.3)

    def conv(self, layer, size, inputs, outputs):
        self.kernel(layer, (size, size, inputs), (outputs,), bias=False)

    def norm(self, layer, shape, names=("scale", "bias")):
        self.draw(f"{layer}/{names[0]}", shape, 0.2, mean=1)
        self.draw(f"{layer}/{names[1]}", shape, 0.3)


def units(stages, channels):
    """Stage and unit counted from 1, channels in, and bottleneck channels."""
    base = channels
    for stage, count in enumerate(stages):
        for unit in range(count):
            yield stage + 1, unit + 1, channels, base << stage
            channels = 4 * base << stage


def vit_arrays(patch=4, channels=3, grid=8, older=True, token=True):
    arrays = Arrays()
    arrays.kernel("embedding", (patch, patch, channels), (WIDTH,))
    positions = "Transformer/posembed_input/pos_embedding" if older else "pos_embedding"
    arrays.draw(positions, (1, grid**2 + token, WIDTH), 0.3)
    if token:
        arrays.draw("cls", (1, 1, WIDTH), 0.3)
    attention, norm, mlp = (1, 2, 3) if older else (0, 1, 0)
    for block in (f"Transformer/encoderblock_{i}" for i in range(DEPTH)):
        arrays.norm(f"{block}/LayerNorm_0", (WIDTH,))
        arrays.norm(f"{block}/LayerNorm_{norm}", (WIDTH,))
        for part in ("query", "key", "value"):
            arrays.kernel(f"{block}/MultiHeadDotProductAttention_{attention}/{part}", (WIDTH,), (HEADS, WIDTH // HEADS))
        arrays.kernel(f"{block}/MultiHeadDotProductAttention_{attention}/out", (HEADS, WIDTH // HEADS), (WIDTH,))
        arrays.kernel(f"{block}/MlpBlock_{mlp}/Dense_0", (WIDTH,), (MLP,))
        arrays.kernel(f"{block}/MlpBlock_{mlp}/Dense_1", (MLP,), (WIDTH,))
    arrays.norm("Transformer/encoder_norm", (WIDTH,))
    arrays.kernel("head", (WIDTH,), (CLASSES,))
    return arrays


def timm_vit(file, **settings):
    sizes = {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS, "mlp_ratio": MLP / WIDTH, "num_classes": CLASSES}
    settings = {"img_size": 32, "patch_size": 4, "act_layer": "gelu_tanh", **sizes, **settings}
    network = vision_transformer.VisionTransformer(**settings).eval()
    network.load_pretrained(str(file))
    return network


@pytest.mark.parametrize(("prefix", "older"), [("", True), ("opt/target/", True), ("params/", False)])
def test_vit(tmp_path, prefix, older):
    state = {"opt/state/step": np.int32(7), "opt/state/head/kernel/grad_ema": np.zeros(3)} if prefix else {}
    np.savez(tmp_path / "vit.npz", **{prefix + key: array for key, array in vit_arrays(older=older).items()}, **state)
    assert_same_logits(vitrail.model.load(tmp_path / "vit.npz")(images()), timm_vit(tmp_path / "vit.npz")(images()))


def test_vit_with_mean_pooling(tmp_path):
    arrays = vit_arrays(older=False, token=False)
    np.savez_compressed(tmp_path / "vit.npz", **arrays)
    theirs = timm_vit(tmp_path / "vit.npz", global_pool="avg", class_token=False, fc_norm=False)
    assert_same_logits(vitrail.model.load(tmp_path / "vit.npz")(images()), theirs(images()))
    del arrays["pos_embedding"]
    np.savez(tmp_path / "sincos.npz", **arrays)
    assert open_weights(str(tmp_path / "sincos.npz")).card.architecture.positions == "sincos"


def test_pre_logits_are_kept(tmp_path):
    arrays = vit_arrays()
    arrays.kernel("pre_logits", (WIDTH,), (WIDTH,))
    np.savez(tmp_path / "vit.npz", **arrays)
    theirs = timm_vit(tmp_path / "vit.npz")  # which drops them
    features = theirs.forward_features(images())[:, 0].detach().numpy()
    hidden = np.tanh(features @ arrays["pre_logits/kernel"] + arrays["pre_logits/bias"])
    assert_same_logits(vitrail.model.load(tmp_path / "vit.npz")(images()), theirs.head(torch.from_numpy(hidden)))


@pytest.mark.parametrize(("stages", "patch", "channels", "grid"), [((2, 1, 2), 1, 1024, 4), ((), 4, 64, 4)])
def test_hybrid(tmp_path, stages, patch, channels, grid):
    arrays = vit_arrays(patch, channels, grid)
    arrays.conv("conv_root", 7, 3, 64)
    arrays.norm("gn_root", (1, 1, 1, 64))
    for stage, unit, inputs, middle in units(stages, 64):
        layers = {"1": (1, inputs, middle), "2": (3, middle, middle), "3": (1, middle, 4 * middle)}
        for name, shape in (layers | ({"_proj": (1, inputs, 4 * middle)} if unit == 1 else {})).items():
            arrays.conv(f"block{stage}/unit{unit}/conv{name}", *shape)
            arrays.norm(f"block{stage}/unit{unit}/gn{name}", (1, 1, 1, shape[-1]))
    np.savez(tmp_path / "hybrid.npz", **arrays)
    stem = partial(vision_transformer_hybrid.HybridEmbed, backbone=vision_transformer_hybrid._resnetv2(stages))
    theirs = timm_vit(tmp_path / "hybrid.npz", embed_layer=stem, img_size=64, patch_size=patch)
    ours = vitrail.model.load(tmp_path / "hybrid.npz")
    assert_same_logits(ours(images(64)), theirs(images(64)))
    a = ours.card.architecture
    assert (a.patch_size, a.gelu, a.group_norm_eps, a.variance_eps, a.deviation_eps) == (16, "tanh", 1e-6, 0, 1e-5)


def test_bit(tmp_path):
    arrays, stages, affine = Arrays(), (1, 2, 1, 1), ("gamma", "beta")
    arrays.conv("resnet/root_block/standardized_conv2d", 7, 3, 32)
    for stage, unit, inputs, middle in units(stages, 32):
        start = f"resnet/block{stage}/unit{unit:02d}"
        for name, shape in {"a": (1, inputs, middle), "b": (3, middle, middle), "c": (1, middle, 4 * middle)}.items():
            arrays.conv(f"{start}/{name}/standardized_conv2d", *shape)
            arrays.norm(f"{start}/{name}/group_norm", (shape[1],), affine)
        if unit == 1:
            arrays.conv(f"{start}/a/proj/standardized_conv2d", 1, inputs, 4 * middle)
    arrays.norm("resnet/group_norm", (1024,), affine)
    arrays.kernel("resnet/head/conv2d", (1, 1, 1024), (CLASSES,))
    np.savez(tmp_path / "bit.npz", **arrays)
    convolution = partial(StdConv2d, eps=1e-8)
    theirs = resnetv2.ResNetV2(stages, num_classes=CLASSES, width_factor=0.5, stem_type="fixed", conv_layer=convolution)
    theirs.eval().load_pretrained(str(tmp_path / "bit.npz"))
    ours = vitrail.model.load(tmp_path / "bit.npz")
    assert_same_logits(ours(images(75)), theirs(images(75)))
    assert ours.card.architecture.variance_eps == 1e-10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{ATTENTION}/key/bias": None}, f"lacks tensor {ATTENTION}/key/bias"),
        ({"cls": None}, "lacks tensor cls"),
        ({"Transformer/posembed_input/pos_embedding": None}, "lacks tensor Transformer/posembed_input"),
        ({"head/kernel": None}, "lacks tensor head/kernel"),
        ({"MAPHead_0/probe": np.zeros(3)}, "unexpected tensor MAPHead_0/probe"),
        ({"Transformer/encoderblock_1/MlpBlock_3/Dense_0/kernel": np.zeros((MLP, WIDTH))}, r"needs \[32, 64\]"),
        ({"cls": np.array([{}], object)}, "cls as a pickle"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, message):
    arrays = {**vit_arrays(), **changes}
    np.savez(tmp_path / "vit.npz", **{key: array for key, array in arrays.items() if array is not None})
    with pytest.raises(UserError, match=message):
        open_weights(str(tmp_path / "vit.npz"))


def test_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.zeros(3))
    with pytest.raises(UserError, match="not a ViT, hybrid or BiT"):
        open_weights(str(tmp_path / "data.npz"))
    (tmp_path / "half.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:100])
    with pytest.raises(UserError, match="cut short"):
        open_weights(str(tmp_path / "half.npz"))
