"""Folders as users of timm and transformers really save them. Each gives the library's result, or says why not."""

import http.server
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import vitrail.model
from tests.model import libraries
from tests.model.miniatures import assert_same_logits, images, miniature, randomised, saved
from vitrail.errors import UserError
from vitrail.jobs.commands.weights import predict
from vitrail.model.weights import checksum, probe
from vitrail.model.weights.export import export
from vitrail.model.weights.formats import transformers as by_hand
from vitrail.model.weights.store import open_weights

NAMES = list(libraries.NAMES)
PHOTO = Image.fromarray(np.random.default_rng(1).integers(0, 256, (4, 6, 3), np.uint8)).resize((288, 192))


def classifier(kind="ViT", names=NAMES, **settings):
    config = getattr(transformers, f"{kind}Config")(**libraries.TOWER, id2label=dict(enumerate(names)), **settings)
    return randomised(getattr(transformers, f"{kind}ForImageClassification")(config))


def squashing(side=32, **settings):
    return transformers.ViTImageProcessor(size={"height": side, "width": side}, **settings)


@torch.no_grad()
def save(folder, model, processor, **options):
    """Return the library's logits for the photo."""
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model(**processor(PHOTO, return_tensors="pt"), **options).logits[0]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def assert_predicts(tmp_path_factory, capsys):
    PHOTO.save(photo := tmp_path_factory.mktemp("photo") / "photo.png")

    def check(folder, expected, names=NAMES):
        capsys.readouterr()
        predict(str(folder), [str(photo)])
        rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
        found = {name: float(score) for _, score, name in rows}
        assert found == pytest.approx(dict(zip(names, expected.tolist(), strict=True)), abs=0.01)

    return check


@pytest.mark.parametrize("kind", ["ViT", "DeiT"])  # one goes into our network, the other into the library's
class TestHeads:
    def test_one_logit_is_a_sigmoid(self, tmp_path, assert_predicts, kind):
        logits = save(tmp_path, classifier(kind, ["defect"]), squashing())
        assert_predicts(tmp_path, logits.sigmoid(), ["defect"])

    def test_a_regression_keeps_its_outputs_and_is_no_classifier(self, tmp_path, assert_predicts, kind):
        outputs = save(tmp_path / "in", classifier(kind, problem_type="regression"), squashing())
        weights = open_weights(str(tmp_path / "in"))
        assert weights.card.regresses
        export(weights, str(tmp_path / "out"))
        assert_predicts(tmp_path / "out", outputs)

    def test_a_replaced_head_does_not_take_the_old_names(self, tmp_path, assert_predicts, kind):
        model = classifier(kind, [f"old {number}" for number in range(10)])
        model.classifier = randomised(torch.nn.Linear(16, 3))
        assert_predicts(tmp_path, save(tmp_path, model, squashing()).softmax(0), ["0", "1", "2"])

    def test_a_processor_of_another_size_sets_the_resolution(self, tmp_path, assert_predicts, kind):
        model = classifier(kind)
        logits = save(tmp_path, model, squashing(64), interpolate_pos_encoding=True)
        assert_predicts(tmp_path, logits.softmax(0))
        assert_same_logits(vitrail.model.load(tmp_path, resolution=32)(images()), model(images()).logits)


def test_names_that_are_not_numbered_as_the_head_is_are_not_used(tmp_path):
    save(tmp_path, classifier(), squashing())
    edit(tmp_path / "config.json", id2label={"1": "a", "2": "b", "3": "c"})
    assert open_weights(str(tmp_path)).card.class_names is None


def test_timms_replaced_head_of_one_logit(tmp_path):
    model = libraries.save(libraries.timm_resnet, tmp_path / "old")
    model.fc = torch.nn.Linear(model.fc.in_features, 1)
    timm.models.save_for_hf(model, str(tmp_path), {"label_names": NAMES}, safe_serialization=True)
    card = open_weights(str(tmp_path)).card
    assert (card.architecture.classes, card.loss, card.class_names) == (1, "sigmoid", None)


@pytest.mark.parametrize("place", ["", "checkpoint-5", "checkpoint-5/adapter_model.safetensors"])
def test_an_adapter_is_never_ignored(tmp_path, place):
    save(tmp_path, classifier(), squashing())
    (folder := tmp_path / place.partition("/")[0]).mkdir(exist_ok=True)
    for name in ("adapter_config.json", "adapter_model.safetensors", "training_args.bin"):
        (folder / name).write_text("{}")
    with pytest.raises(UserError, match="peft adapter that names no base model"):
        open_weights(str(tmp_path / place))


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.5),
        lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 48}, crop_size=32),
        lambda: transformers.EfficientNetImageProcessor(
            size=32, resample=2, rescale_factor=1 / 127.5, include_top=True
        ),
        lambda: transformers.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=32),
    ],
    ids=["crop_pct", "blue-first", "normalised-twice", "enlarged"],
)
def test_a_processor_with_rules_of_its_own_is_followed(tmp_path, assert_predicts, processor):
    assert_predicts(tmp_path, save(tmp_path, classifier(), processor()).softmax(0))


def test_a_processor_that_does_not_resize_gets_images_of_the_models_size(tmp_path, assert_predicts):
    logits = save(tmp_path, classifier(), squashing())
    transformers.ViTImageProcessor(do_resize=False).save_pretrained(tmp_path)
    assert_predicts(tmp_path, logits.softmax(0))


def test_a_nested_processor_comes_first_as_in_transformers(tmp_path):
    save(tmp_path, classifier(), squashing())
    nested = {"image_processor": squashing(image_mean=[0.1, 0.2, 0.3]).to_dict()}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert open_weights(str(tmp_path)).card.mean == tuple(theirs.image_mean) == (0.1, 0.2, 0.3)


def test_a_checkpoint_takes_the_processor_above_it_and_no_other_folder_guesses(tmp_path, assert_predicts):
    logits = save(tmp_path, model := classifier(), squashing(image_mean=[0.1, 0.2, 0.3]))
    model.save_pretrained(tmp_path / "checkpoint-5")
    assert_predicts(tmp_path / "checkpoint-5", logits.softmax(0))

    model.save_pretrained(other := tmp_path / "other")
    with pytest.raises(UserError, match=r"no preprocessor_config\.json.*ViTImageProcessor\(size="):
        open_weights(str(other))
    transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3], image_std=0.5).save_pretrained(other)
    assert_predicts(other, logits.softmax(0))


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda: transformers.MobileNetV2ImageProcessor(size={"height": 24, "width": 24}, crop_size=32), "pads"),
        (lambda: transformers.BitImageProcessor(size={"shortest_edge": 32}, do_center_crop=False), "one size"),
        (lambda: transformers.BitImageProcessor(size={"height": 40, "width": 64}, crop_size=32), "levels from ours"),
    ],
)
def test_preprocessing_that_a_card_cannot_describe_is_refused(tmp_path, processor, message):
    classifier().save_pretrained(tmp_path)
    processor().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        open_weights(str(tmp_path))


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"crop_pct": 1.15}, "pads.*`crop_pct` of at most 1"),
        ({"crop_mode": "border"}, "pads"),
    ],
)
def test_timms_inputs_that_we_cannot_make_are_refused(tmp_path, stated, message):
    libraries.save(libraries.timm_resnet, tmp_path)
    file = tmp_path / "config.json"
    edit(file, pretrained_cfg=json.loads(file.read_text())["pretrained_cfg"] | stated)
    with pytest.raises(UserError, match=message):
        open_weights(str(tmp_path))


def test_a_setting_that_we_misread_sends_the_weights_to_the_librarys_model(tmp_path, assert_predicts, monkeypatch):
    monkeypatch.setitem(by_hand._GELUS, "relu", "exact")
    logits = save(tmp_path, classifier(hidden_act="relu"), squashing())
    assert open_weights(str(tmp_path)).card.architecture.family == "transformers"
    assert_predicts(tmp_path, logits.softmax(0))


def test_probabilities_that_are_not_the_pipelines_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(by_hand, "loss_of", lambda *_: "softmax")
    save(tmp_path, classifier(names=["p", "q"], problem_type="multi_label_classification"), squashing())
    with pytest.raises(UserError, match="its probabilities differ from the library's"):
        open_weights(str(tmp_path))


def test_the_verdict_is_remembered_until_something_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / "cache"))
    compared, compare = [], probe.output_difference
    monkeypatch.setattr(probe, "output_difference", lambda *given: compared.append(1) or compare(*given))
    save(folder := tmp_path / "model", model := classifier(), squashing())

    def comparisons():
        compared.clear()
        open_weights(str(folder))
        return len(compared)

    assert (comparisons(), comparisons()) == (1, 0)
    edit(folder / "config.json", layer_norm_eps=1e-5)
    assert comparisons() == 1
    squashing(image_std=0.25).save_pretrained(folder)
    assert comparisons() == 1
    model.classifier.bias.data += 1
    model.save_pretrained(folder)
    assert comparisons() == 1

    script = "import sys; from vitrail.model.weights.store import open_weights; open_weights(sys.argv[1]); "
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules", folder], check=True)


def test_a_stored_card_with_a_key_that_is_no_longer_used_opens(tmp_path, caplog):
    saved(tmp_path, miniature("vit"))
    before = open_weights(str(tmp_path))
    record = json.loads((tmp_path / "model.json").read_text())
    record["preprocessing"]["sets_defaults"] = True
    checksum.write_json(str(tmp_path / "model.json"), 1, record)
    assert open_weights(str(tmp_path)) == before and not caplog.text


def test_a_gated_model_says_how_to_get_access(tmp_path, monkeypatch):
    class GatedHub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            with pytest.raises(UserError, match=r"gated model\. Ask for access .* org/name.*HF_TOKEN"):
                open_weights("hf://org/name")
        finally:
            server.shutdown()
