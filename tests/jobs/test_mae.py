"""`objective: mae` through whole jobs, with transformers as the oracle."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.jobs.samples import TINY, curve, finetune, first_inputs, mae_job, trial_of
from tests.model.miniatures import assert_same_logits, images, miniature, randomised, saved
from vitrail.errors import UserError
from vitrail.jobs.output import journal, privacy
from vitrail.model import load
from vitrail.model.evaluation import knn
from vitrail.model.weights.export import export
from vitrail.model.weights.store import open_weights
from vitrail.pipeline import rng

SIZES = {"image_size": 32, "patch_size": 8, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 48, "decoder_hidden_size": 24, "decoder_num_hidden_layers": 2}
SIZES |= {"decoder_num_attention_heads": 3, "decoder_intermediate_size": 40}
STILL = {"lr": 0, "weight_decay": 0}


def theirs(folder, **settings):
    network = randomised(transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**SIZES | settings)))
    network.save_pretrained(folder)
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    processor.save_pretrained(folder)
    return network


def going_on(data, output, source, **settings):
    job = mae_job(data, output, **{"from": str(source), "objective": "mae", "steps": 1} | settings)
    del job["stages"]["pre"]["model"], job["stages"]["pre"]["resolution"]
    return job


@pytest.mark.parametrize("settings", [{"norm_pix_loss": False}, {"norm_pix_loss": True, "mask_ratio": 0.6}])
def test_the_loss_and_its_gradient_are_transformers(local_run, cifar, tmp_path, settings):
    network = theirs(tmp_path / "mae", **settings)
    if not settings["norm_pix_loss"]:  # under the names of the authors' own upload
        tensors = load_file(file := tmp_path / "mae/model.safetensors")
        save_file(
            {key.replace("decoder_encoder.layer", "decoder_layers"): tensors[key].clone() for key in tensors}, file
        )
    folder = local_run(going_on(cifar, tmp_path / "out", tmp_path / "mae"))["stages"]["pre"]["folder"]
    noise = torch.from_numpy(rng.uniform(0, "mae", 1, range(32), 16)).float()
    loss = network(first_inputs(local_run.tasks[0]).images, noise=noise).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in network.parameters() if p.grad is not None])
    assert curve(folder)[1] == pytest.approx(loss.item(), abs=1e-5)
    assert journal.history(folder)["train/grad_norm"][1] == pytest.approx(norm.item(), rel=1e-4)


def test_new_weights_have_the_authors_positions_and_keep_them(local_run, cifar, tmp_path):
    stage = local_run(mae_job(cifar, tmp_path, steps=30, optimizer={"lr": 3e-3}))["stages"]["pre"]
    tensors = load_file(f"{stage['weights']}/model.safetensors")
    column, row = (place * 10_000 ** -(torch.arange(8) / 8) for place in (3, 1))  # of patch 7, after the class token
    torch.testing.assert_close(
        tensors["positions"][0, 8], torch.cat([column.sin(), column.cos(), row.sin(), row.cos()])
    )
    assert not tensors["positions"][0, 0].any()
    assert curve(stage["folder"])[30] < 0.8 * curve(stage["folder"])[1] and "head.weight" not in tensors
    [picture] = privacy.pictures(stage["folder"])
    assert picture.endswith("reconstructions-0000030.png") and Image.open(picture).width > 9 * 96


def test_the_weights_serve_every_later_stage(local_run, cifar, tmp_path, caplog):
    job = mae_job(cifar, tmp_path / "out", steps=3, ema=0.5)
    job["stages"]["pre"]["objective"]["mask"] = 0.5
    again = {"kind": "pretrain", "from": "pre", "objective": "mae", "train": "web", "steps": 1, "batch_size": 8}
    scored = {"from": "pre", "train": "test", "eval": ["test"]}
    job["stages"] |= {
        "again": again | {"optimizer": STILL},
        "larger": again | {"resolution": 48},
        "other": again | {"objective": {"name": "mae", "decoder": {"width": 8}}},
        "tuned": finetune(resolution=32, steps=1),
        "few": scored | {"kind": "fewshot", "shots": [1], "repeats": 1},
        "near": scored | {"kind": "knn", "k": 1},
        "vectors": {"kind": "predict", "from": "pre", "data": ["test"], "embeddings": True},
    }
    stages = local_run(job)["stages"]
    pre, again, tuned = (
        load_file(f"{stages[name]['weights']}/model.safetensors") for name in ("pre", "again", "tuned")
    )
    torch.testing.assert_close(again, pre, rtol=0, atol=0)
    assert open_weights(stages["again"]["weights"]).card.objective["mask"] == 0.5
    assert "objective.mask_token" in pre and not any(name.startswith("objective") for name in tuned)
    assert [record.message for record in caplog.records if "decoder" in record.message] == [
        "other: The weights have a decoder of other sizes, so a new one is trained."
    ]
    assert 0 < stages["near"]["metrics"]["test/top1"] < 0.5 and stages["vectors"]["predictions"]

    export(open_weights(stages["pre"]["weights"]), str(tmp_path / "hf"), "transformers")
    exported = transformers.AutoModel.from_pretrained(tmp_path / "hf", add_pooling_layer=False)
    assert_same_logits(load(stages["pre"]["weights"])(images()), exported(images()).last_hidden_state[:, 0])


def test_labels_are_ignored_in_any_mix(local_run, cifar, tmp_path):
    job = mae_job(cifar, tmp_path, steps=2, train=["train", "web"], augment={"mixup": 1, "cutmix": 1})
    assert len(curve(local_run(job)["stages"]["pre"]["folder"])) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_smoothing": 0.1}, "`label_smoothing` would do nothing"),
        ({"class_weights": "balanced"}, "`class_weights` would do nothing"),
        ({"eval": ["test"]}, "`eval` needs a head.*`probes`"),
        ({"loss": "sigmoid"}, "`loss` needs a head"),
        ({"head_bias": -1}, "`head_bias` needs a head"),
        ({"log_model": True}, "`log_model` needs a head"),
        ({"model": "R26x1"}, "needs a plain ViT.*R26x1"),
        ({"model": TINY | {"pre_logits": True}}, "would not train a pre-logits"),
        ({"model": TINY | {"positions": "learned"}}, "keeps the positions fixed"),
        ({"objective": {"name": "mae", "mask": 0.99}}, "leaves 0 of 16 patches visible"),
        ({"objective": {"name": "mae", "decoder": {"width": 40}}}, "multiple of 4 and of the 16 heads"),
        ({"objective": {"name": "mae", "teacher": "pre"}}, "unknown key `teacher`"),
        ({"objective": "may"}, "name cannot be `may`. Did you mean `mae`"),
        ({"objective": {"mask": 0.5}}, "name is missing"),
        ({"objective": "classify"}, "web has no labels"),
        ({"from": "./weights"}, "either `from` or `model`"),
    ],
)
def test_what_would_be_ignored_is_refused(cifar, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        trial_of(mae_job(cifar, tmp_path, **settings))


def test_a_plain_vit_gets_a_new_decoder(local_run, cifar, tmp_path, caplog):
    saved(tmp_path / "vit", miniature("vit-pre-logits"))
    objective = {"name": "mae", "decoder": {"width": 16, "depth": 1}}
    stage = local_run(going_on(cifar, tmp_path / "out", tmp_path / "vit", objective=objective))["stages"]["pre"]
    a = open_weights(stage["weights"]).card.architecture
    assert (a.classes, a.pre_logits, a.resolution) == (0, False, 32) and "come with no MAE decoder" in caplog.text


def test_a_stage_can_take_the_mean_of_the_patches(local_run, cifar, tmp_path):
    network = theirs(tmp_path / "mae", mask_ratio=0.0)
    job = mae_job(cifar, tmp_path / "out")
    job["stages"] = {"tuned": finetune(str(tmp_path / "mae"), pool="mean", resolution=32, steps=1, optimizer=STILL)}
    weights = local_run(job)["stages"]["tuned"]["weights"]
    expected = network.vit(images()).last_hidden_state[:, 1:].mean(1)
    assert_same_logits(load(weights).features(images()), expected)
    export(open_weights(weights), str(tmp_path / "timm"), "timm")
    exported = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()
    assert_same_logits(exported.forward_head(exported.forward_features(images()), pre_logits=True), expected)
    job["stages"]["back"] = finetune("tuned", pool="token", head="keep", resolution=32)
    with pytest.raises(UserError, match="`pool` changes the features"):
        trial_of(job, "back")


def test_keep_best_keeps_the_decoder_of_the_same_step(local_run, cifar, tmp_path, monkeypatch):
    monkeypatch.setattr(knn, "vote", lambda neighbours, *_: np.zeros(len(neighbours), int))  # so the steps tie
    probes = {"near": {"kind": "knn", "train": "test", "eval": ["test"], "k": 1, "every": 1}}
    optimizer = {"schedule": "constant", "warmup_steps": 0}
    job = mae_job(cifar, tmp_path, steps=1, optimizer=optimizer, precision="bf16")
    job["stages"]["best"] = job["stages"]["pre"] | {"steps": 2, "probes": probes, "keep_best": "test/knn_top1"}
    first, best = (load_file(f"{stage['weights']}/model.safetensors") for stage in local_run(job)["stages"].values())
    torch.testing.assert_close(best, first, rtol=0, atol=0)
