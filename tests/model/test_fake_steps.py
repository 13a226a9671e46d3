"""Every family and objective takes its whole step on fake CUDA tensors, where reading a value back raises."""

import pytest

from tests import pins
from tests.jobs.samples import MAE, TINY, trial_of
from tests.model import fake_steps, libraries, pairs
from tests.model.miniatures import miniature, saved
from vitrail.errors import UserError
from vitrail.model.families import FAMILIES
from vitrail.model.objectives import OBJECTIVES

VIT = TINY | {"name": "ViT-Ti/8"}
RESNET = {"name": "R26x1", "stages": [1, 1], "stem_width": 16}
HYBRID = TINY | {"name": "R26+ViT-Ti/8", "stages": [1, 1], "stem_width": 16, "depth": 1}
RANDOM = {"dropout": 0.1, "stochastic_depth": 0.1}
AUGMENT = {"three_augment": True, "randaugment": True, "color_jitter": 0.3, "erasing": 0.25, "cutmix": 1, "mixup": 0.8}
FP32, BF16 = {"cuda float32"}, {"cuda bfloat16"}
CASES = {  # a stage's keys, and what its blocks put out
    "vit": ({"model": VIT, "augment": AUGMENT, "patch_dropout": 0.25, "ema": 0.9, **RANDOM}, FP32),
    "vit-bf16": ({"model": VIT | {"layer_scale": 0.1}, "bf16_residual": True, "loss": "sigmoid", **RANDOM}, BF16),
    "resnet": ({"model": RESNET, "optimizer": {"name": "sgd"}, "class_weights": "balanced", **RANDOM}, BF16),
    "hybrid": ({"model": HYBRID, "optimizer": {"name": "lamb"}, "activation_checkpointing": True}, FP32),
    "hybrid-bf16": ({"model": HYBRID, "bf16_residual": True, "micro_batch_size": 2}, BF16),
    "timm": ({"model": {"name": "timm/resnet10t", "args": libraries.RESNET}, **RANDOM}, BF16),
    "transformers": ({"from": "dinov2", **RANDOM}, FP32),
    "custom": ({"model": {"factory": "tests.model.test_dropout:Dropping"}}, BF16),
    "mae": ({"model": VIT, "objective": MAE, "optimizer": {"name": "muon"}}, FP32),
    "mae-bf16": ({"model": VIT, "objective": MAE, "bf16_residual": True}, BF16),
    "distill": ({"model": VIT, "objective": {"name": "distill", "teacher": "vit"}, "resolution": 16}, FP32),
    "distill-features": ({"model": RESNET, "objective": {"name": "distill", "teacher": "dinov2"}}, BF16),
    "dino": ({"model": VIT, "objective": {"name": "dino", "prototypes": 16}, "micro_batch_size": 2}, FP32),
    "regress": ({"model": VIT, "objective": {"name": "regress"}, "train": "numbers"}, FP32),
    "siglip": ({"from": "siglip", "objective": {"name": "siglip"}, "train": "web", "micro_batch_size": 2}, FP32),
    "clip": ({"from": "clip", "objective": {"name": "clip"}, "train": "web"}, FP32),
}


@pytest.fixture(scope="module")
def task_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fake-steps")
    data = pins.write_data(folder / "data")
    saved(folder / "vit", miniature("vit"))
    libraries.save(libraries.dinov2, folder / "dinov2")
    pairs.save(pairs.siglip, folder / "siglip")
    pairs.save(pairs.clip, folder / "clip")
    pairs.write_captioned(folder / "web", 8)
    (folder / "numbers.csv").write_text("key,size\n" + "".join(f"{n:03d},{n / 7}\n" for n in range(200)))
    numbers = {"shards": data, "labels": str(folder / "numbers.csv"), "target": "size"}

    def task(stage):
        stage = {"kind": "pretrain", "train": "train", "steps": 2, "batch_size": 4, "resolution": 32} | stage
        if "from" in stage:
            stage["from"] = str(folder / stage["from"])
        if teacher := stage.get("objective", {}).get("teacher"):
            stage["objective"] = stage["objective"] | {"teacher": str(folder / teacher)}
        datasets = {"train": data, "web": str(folder / "web"), "numbers": numbers}
        job = {"name": "job", "output": str(folder / "out"), "datasets": datasets}
        return trial_of(job | {"stages": {"pre": stage | {"compile": False}}}).task

    return task


def test_the_cases_cover_every_family_and_objective():
    assert {*FAMILIES, *OBJECTIVES} - {"classify"} <= set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_step_stays_on_the_device_and_trains_every_parameter_in_fp32(on_fake_cuda, task_of, name):
    stage, stream = CASES[name]
    found, untrained = on_fake_cuda(fake_steps.observed, task_of(stage))
    assert found == {"stream": stream, "gradients": FP32, "state": FP32, "result": FP32, "features": FP32}
    assert not untrained


def test_a_bf16_residual_stream_is_refused_for_someone_elses_network(task_of):
    with pytest.raises(UserError, match="`bf16_residual` is for plain ViTs, hybrids and ResNets"):
        task_of(CASES["timm"][0] | {"bf16_residual": True})
