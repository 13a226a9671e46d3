"""`vitrail import`."""

import argparse

import pytest
import timm
import torch
import torchvision

import vitrail.model
from tests.model.miniatures import images
from vitrail.errors import UserError
from vitrail.jobs.commands.weights import import_
from vitrail.model.weights.store import open_weights


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=3).eval()


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensors: tensors,
        lambda tensors: {"state_dict": prefixed("model.", tensors), "epoch": 3},
        lambda tensors: {"model": prefixed("module._orig_mod.", tensors), "optimizer": {"state": {}}},
    ],
)
def test_the_usual_wrappings_give_the_networks_logits(tmp_path, network, wrap):
    torch.save(wrap(network.state_dict()), tmp_path / "model.pth")
    import_(str(tmp_path / "model.pth"), str(tmp_path / "out"), "timm/test_resnet", "64,96", "0.4", None, "a,b,c")
    card = open_weights(str(tmp_path / "out")).card
    assert (card.architecture.size, card.mean, card.class_names) == ((64, 96), (0.4, 0.4, 0.4), ("a", "b", "c"))
    inputs = torch.randn(2, 3, 64, 96)
    torch.testing.assert_close(vitrail.model.load(str(tmp_path / "out"))(inputs), network(inputs), atol=1e-5, rtol=0)


def test_torchvisions_resnet_fits_timms(tmp_path):
    theirs = torchvision.models.resnet18(num_classes=4).eval()
    torch.save(theirs.state_dict(), tmp_path / "model.pth")
    import_(str(tmp_path / "model.pth"), str(tmp_path / "out"), "timm/resnet18.tv_in1k", "32")
    torch.testing.assert_close(vitrail.model.load(str(tmp_path / "out"))(images()), theirs(images()), atol=1e-5, rtol=0)


def test_a_vit_of_another_size_asks_for_it(tmp_path):
    theirs = timm.create_model("test_vit", img_size=32, num_classes=0).eval()
    torch.save(theirs.state_dict(), file := str(tmp_path / "model.pth"))
    with pytest.raises(UserError, match=r"(?s)pos_embed is \[1, 5, 64\] and not.*--resolution"):
        import_(file, str(tmp_path / "out"), "timm/test_vit")
    import_(file, str(tmp_path / "out"), "timm/test_vit", "32")
    torch.testing.assert_close(vitrail.model.load(str(tmp_path / "out"))(images()), theirs(images()), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda tensors: {"model": tensors, "args": argparse.Namespace()}, "argparse.Namespace.*could run code"),
        (lambda tensors: {"weights_of_mine": tensors}, "the keys weights_of_mine"),
        (
            lambda tensors: {name.replace("layer1", "first"): tensor for name, tensor in tensors.items()},
            r"(?s)Missing: layer1.0.conv1.weight.*Not in the network: first.0.conv1.weight",
        ),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_nothing_is_written(tmp_path, network, content, message):
    torch.save(content(network.state_dict()), tmp_path / "model.pth")
    with pytest.raises(UserError, match=message):
        import_(str(tmp_path / "model.pth"), str(tmp_path / "out"), "timm/test_resnet")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("keep", [0, 10, 2000])
def test_a_file_that_is_cut_short_is_refused(tmp_path, network, keep):
    torch.save(network.state_dict(), file := tmp_path / "model.pth")
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(UserError, match="cannot be read as a state dictionary"):
        import_(str(file), str(tmp_path / "out"), "timm/test_resnet")


def test_a_file_of_the_users_is_not_replaced(tmp_path, network):
    torch.save(network.state_dict(), tmp_path / "model.pth")
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        import_(str(tmp_path / "model.pth"), str(tmp_path), "timm/test_resnet")
    assert (tmp_path / "config.json").read_text() == "mine"
