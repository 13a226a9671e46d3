import hashlib
import http.server
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vitrail.model
from tests.model.miniatures import MINIATURES, images, miniature, saved
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.families import describe, retarget
from vitrail.model.families.vit.network import resize_positions
from vitrail.model.weights.card import Card
from vitrail.model.weights.export import export
from vitrail.model.weights.store import adaptation_notes, open_weights, save_weights, update_card

COMMIT = "a" * 40


@pytest.mark.parametrize("kind", MINIATURES)
def test_saved_weights_come_back(tmp_path, kind):
    card = {"mean": (0.1, 0.2, 0.3), "resize": "center", "class_names": ("a", "b", "ç", "d", "e"), "loss": "sigmoid"}
    network = saved(tmp_path, miniature(kind), **card)
    weights = pickle.loads(pickle.dumps(open_weights(str(tmp_path))))
    assert weights.card == Card(miniature(kind), **card)
    assert weights.digest == hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    assert torch.equal(vitrail.model.load(tmp_path / "model.safetensors")(images()), network(images()))


def test_the_same_tensors_make_the_same_file(tmp_path):
    tensors = saved(tmp_path / "a", miniature("vit")).state_dict()
    save_weights(str(tmp_path / "b"), Card(miniature("vit")), dict(reversed(tensors.items())))
    assert open_weights(str(tmp_path / "a")).digest == open_weights(str(tmp_path / "b")).digest
    assert len({file.stat().st_mode for file in (tmp_path / "a").iterdir()}) == 1


def test_weights_go_to_s3_and_back(bucket, tmp_path):
    network = saved(f"{bucket}/ours", miniature("vit"))
    assert torch.equal(vitrail.model.load(f"{bucket}/ours/")(images()), network(images()))
    export(open_weights(f"{bucket}/ours"), f"{bucket}/theirs", "timm")
    assert torch.equal(vitrail.model.load(f"{bucket}/theirs")(images()), network(images()))
    assert vitrail.model.load(f"{bucket}/theirs/model.safetensors").card.architecture == miniature("vit")
    with pytest.raises(UserError, match="no such weights"):
        open_weights(f"{bucket}/absent")


@pytest.mark.parametrize("kind", MINIATURES)
def test_fine_tuning_starts_from_a_zero_head_at_the_new_resolution(tmp_path, kind):
    old = saved(tmp_path, miniature(kind)).state_dict()
    network = vitrail.model.load(tmp_path, resolution=48, classes=3)
    assert torch.equal(network(images(48)), torch.zeros(3, 3))
    assert network.pre_logits is None
    kept = [name for name in network.state_dict() if not name.startswith(("head.", "positions"))]
    assert all(torch.equal(network.state_dict()[name], old[name]) for name in kept)


def test_a_new_head_takes_its_bias(tmp_path):
    saved(tmp_path, miniature("vit"))
    target = retarget(miniature("vit"), resolution=32, classes=5, head_bias=-10)
    tensors = dict(open_weights(str(tmp_path)).adapted_to(target, new_head=True))
    assert tensors["head.bias"].tolist() == [-10] * 5
    assert not tensors["head.weight"].any()


def test_our_positions_are_resized_as_the_authors_do():
    from scipy.ndimage import zoom

    positions = torch.randn(1, 65, 32)
    resized = resize_positions(positions, miniature("vit"), (12, 12))
    expected = zoom(positions[0, 1:].reshape(8, 8, 32).numpy(), (1.5, 1.5, 1), order=1)
    np.testing.assert_allclose(resized[0, 1:], expected.reshape(144, 32), atol=1e-5)
    assert torch.equal(resized[0, 0], positions[0, 0])


def test_the_log_says_what_changes(tmp_path):
    source = miniature("vit-pre-logits")
    saved(tmp_path, source)
    weights = open_weights(str(tmp_path))
    assert adaptation_notes(weights, source, new_head=False) == []
    assert adaptation_notes(weights, retarget(source, resolution=64, classes=3), new_head=True) == [
        (logging.INFO, "Position grid resized (bilinear) from 8x8 to 16x16 for 64 px."),
        (logging.INFO, "Pre-logits layer dropped."),
        (logging.INFO, "Head reset to zero, for 3 classes."),
    ]
    ((level, note),) = adaptation_notes(weights, retarget(source, resolution=12, classes=None), new_head=False)
    assert level == logging.WARNING
    assert "8x8 to 3x3" in note


def rewrite(file, **changes):
    tensors = {**load_file(file), **changes}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: rewrite(file, positions=None), "lacks tensor positions"),
        (lambda file: rewrite(file, registers=torch.zeros(4)), "unexpected tensor registers"),
        (lambda file: rewrite(file, positions=torch.zeros(1, 17, 32)), r"\[1, 17, 32\], but .* needs \[1, 65, 32\]"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), "cut short"),
        (lambda file: file.write_bytes(b""), "cut short"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda file: torch.save({}, file), "no safetensors header"),
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "never loaded"),
        (lambda file: file.rename(file.with_name("best.safetensors")), "Did you mean .*best.safetensors"),
        (lambda file: file.with_name("model.json").unlink(), "no model.json or config.json"),
        (lambda file: file.with_name("model.json").write_text('{"format": 2}'), "Upgrade"),
        (lambda file: file.with_name("model.json").write_text('{"format": 1}'), "describe no network"),
        (lambda file: shutil.rmtree(file.parent), "no such weights"),
    ],
)
def test_damage_is_found_on_opening(tmp_path, damage, message):
    saved(tmp_path / "weights", miniature("vit"))
    damage(tmp_path / "weights" / "model.safetensors")
    with pytest.raises(UserError, match=message) as refusal:
        open_weights(str(tmp_path / "weights"))
    assert str(tmp_path) in str(refusal.value)


def test_changed_values_are_found_on_reading(tmp_path):
    saved(tmp_path, miniature("vit"))
    rewrite(tmp_path / "model.safetensors", class_token=torch.ones(1, 1, 32))
    with pytest.raises(UserError, match="damaged or was changed"):
        vitrail.model.load(tmp_path)


def test_a_changed_card_is_refused_until_its_checksum_is_taken_out(tmp_path):
    saved(tmp_path, miniature("vit"))
    (file := tmp_path / "model.json").write_text(file.read_text().replace("0.5", "0.4", 1))
    with pytest.raises(UserError, match=r"model.json is damaged or was changed. .* delete its `checksum`"):
        open_weights(str(tmp_path))
    file.write_text("".join(line for line in file.read_text().splitlines(keepends=True) if "checksum" not in line))
    assert open_weights(str(tmp_path)).card.mean == (0.4, 0.5, 0.5)


def test_a_card_that_a_program_has_rewritten_is_used_aloud(tmp_path, caplog):
    saved(tmp_path, miniature("vit"))
    card = json.loads((file := tmp_path / "model.json").read_text())
    assert int(card["size"]) == file.stat().st_size
    file.write_text(json.dumps(card | {"preprocessing": card["preprocessing"] | {"mean": [0.4, 0.5, 0.5]}}))
    assert open_weights(str(tmp_path)).card.mean == (0.4, 0.5, 0.5) and "model.json was edited" in caplog.text


def test_a_card_takes_new_class_names_unless_the_user_has_edited_it(tmp_path):
    saved(tmp_path, miniature("vit"), class_names=tuple("abcde"))
    renamed = Card(miniature("vit"), class_names=tuple("vwxyz"))
    update_card(str(tmp_path), renamed)
    assert open_weights(str(tmp_path)).card == renamed
    card = json.loads((file := tmp_path / "model.json").read_text())
    del card["checksum"]
    file.write_text(json.dumps(card | {"class_names": list("klmno")}))
    update_card(str(tmp_path), renamed)
    assert open_weights(str(tmp_path)).card.class_names == tuple("klmno")


def flip_last_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_a_damaged_copy_in_the_nodes_cache_is_fetched_again(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path))
    network = saved(bucket, miniature("vit"))
    vitrail.model.load(bucket)
    flip_last_bit(next(storage.cache_folder().iterdir()))
    torch.testing.assert_close(vitrail.model.load(bucket).state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder of hf://org/name's main branch, in an offline hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache = tmp_path / "models--org--name"
    (cache / "refs").mkdir(parents=True)
    (cache / "refs" / "main").write_text(COMMIT)
    (cache / "snapshots" / COMMIT).mkdir(parents=True)
    return cache / "snapshots" / COMMIT


def test_a_hub_model_stays_at_its_pinned_commit(repository):
    saved(repository, miniature("vit"))
    first = open_weights("hf://org/name")
    assert first.revision == COMMIT
    saved(repository.with_name("b" * 40), miniature("resnet"))
    (repository.parents[1] / "refs" / "main").write_text("b" * 40)
    assert open_weights("hf://org/name").digest != first.digest
    assert open_weights("hf://org/name", COMMIT) == first
    assert open_weights(f"hf://org/name@{COMMIT}").digest == first.digest
    assert "positions" in dict(first.tensors())


def test_damage_in_the_hubs_cache_is_found(repository, tmp_path):
    saved(tmp_path / "ours", miniature("vit"))
    export(open_weights(str(tmp_path / "ours")), str(repository))
    (blobs := repository.parents[1] / "blobs").mkdir()
    link = repository / "model.safetensors"
    link.symlink_to(link.rename(blobs / hashlib.sha256(link.read_bytes()).hexdigest()))
    assert "positions" in vitrail.model.load("hf://org/name").state_dict()
    flip_last_bit(link)
    with pytest.raises(UserError, match=f"damaged .* hf download --force-download --revision {COMMIT} org/name$"):
        vitrail.model.load("hf://org/name")


def test_a_hub_model_may_be_in_shards(repository, tmp_path):
    ours = saved(tmp_path / "ours", miniature("vit"))
    export(open_weights(str(tmp_path / "ours")), str(repository))
    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(load_file(repository / "model.safetensors"))}
    for part in set(places.values()):
        tensors = load_file(repository / "model.safetensors")
        save_file({name: tensors[name] for name in places if places[name] == part}, repository / part)
    (repository / "model.safetensors").unlink()
    (index := repository / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert torch.equal(vitrail.model.load("hf://org/name")(images()), ours(images()))
    index.write_text(json.dumps({"weight_map": {"positions": "../ours/model.safetensors"}}))
    with pytest.raises(UserError, match="files that lie beside it"):
        open_weights("hf://org/name")


def test_hub_mistakes_are_named(repository):
    (repository / "config.json").write_text(json.dumps({"model_type": "vit"}))
    for location, message in [
        ("hf://org/name", "has no model.safetensors"),
        ("hf://org/other", "not in this machine's cache"),
        ("hf://name", "hf://org/name"),
    ]:
        with pytest.raises(UserError, match=message):
            open_weights(location)


def test_a_hub_model_cannot_name_a_factory(repository):
    save_weights(str(repository), Card(describe(None, factory="nets:build")), {"a": torch.zeros(1)})
    with pytest.raises(UserError, match="asks to run the function nets:build"):
        open_weights("hf://org/name")


def test_a_mirror_that_lists_no_files_is_asked_for_each_by_name(tmp_path):
    saved(tmp_path / "served", miniature("vit"))

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = tmp_path / "served" / self.path.rpartition("/")[2]
            body = file.read_bytes() if "/resolve/" in self.path and file.is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        script = "from vitrail.model.weights.store import open_weights; print(open_weights('hf://org/name').digest)"
        digest = subprocess.check_output([sys.executable, "-c", script], env=os.environ | hub, text=True)
        server.shutdown()
    assert digest.strip() == open_weights(str(tmp_path / "served")).digest
