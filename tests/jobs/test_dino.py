"""`objective: dino` as a stage: its step against lightly, one result on any workers, and its safeguards."""

import contextlib
import dataclasses
import itertools
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import vitrail.model
from tests.jobs import local
from tests.jobs.samples import TINY, curve, digits_job, first_inputs, task_of, trial_of
from tests.jobs.test_objectives import run_all, run_until_killed
from tests.model import libraries
from tests.model.miniatures import TRANSFORMER, images, saved
from vitrail.errors import UserError
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.output import journal
from vitrail.jobs.report.page import write_report
from vitrail.jobs.task import Diverged
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import new_learner
from vitrail.model.families import describe
from vitrail.model.objectives.dino import losses
from vitrail.model.objectives.dino.objective import hidden_patches
from vitrail.model.training import checkpoint_store
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.settings import Execution
from vitrail.pipeline.loading.local import read

DINO = {"name": "dino", "local_crops": 3, "prototypes": 48, "head": {"width": 24, "bottleneck": 8}}
PROBE = {"near": {"kind": "knn", "train": "train", "eval": ["test"], "every": 4}}


@pytest.fixture
def job(drawn, tmp_path):
    def make(objective=None, start=None, **settings):
        stage = {"model": TINY | {"name": "ViT-Ti/8"}, "resolution": 32, "batch_size": 22, "steps": 8, "eval": []}
        stage |= {"objective": DINO | (objective or {}), "augment": {}, "optimizer": {}}
        job = digits_job(drawn, tmp_path / "out", **stage | settings)
        if start:
            del job["stages"]["pre"]["model"]
            job["stages"]["pre"]["from"] = str(start)
        return job

    return make


@contextlib.contextmanager
def learner_of(task):
    with local.alone() as world:
        yield new_learner(task, task.training, WorkerContext(world, read, local.Reporter()))


def lightlys_losses(model, batch, masks):
    """lightly's DINO and iBOT losses only centre, so they get the logarithms of its own Sinkhorn-Knopp's targets."""
    from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
    from lightly.loss.swav_loss import sinkhorn

    from vitrail.model.families.backbone import PatchMask

    def logits(head, features):
        return F.normalize(head(features), dim=-1) @ head.prototypes().T

    def balanced(head, features):
        return 0.04 * sinkhorn(logits(head, features), iterations=3, epsilon=0.04).log()

    whole, hidden = torch.cat([batch["global_1"], batch["global_2"]]), masks.transpose(0, 1).flatten(0, 1)
    teacher = model["teacher"].forward_features(whole)
    student = model.backbone.forward_features(whole, mask=PatchMask(hidden, model["mask_token"]))
    views = [*student.pooled.chunk(2), *(model.backbone.forward_features(v).pooled for v in batch["local"].unbind(1))]
    heads, teacher_heads = model["heads"], model["teacher_heads"]
    return {
        "dino_loss": DINOLoss(48)(
            balanced(teacher_heads["image"], teacher.pooled).chunk(2), [logits(heads["image"], v) for v in views]
        ),
        "ibot_loss": IBOTPatchLoss(48)(
            balanced(teacher_heads["patch"], teacher.patches[hidden]),
            logits(heads["patch"], student.patches[hidden]),
            hidden.unflatten(1, (4, 4)),
        ),
        "koleo_loss": KoLeoLoss()(views[0]) + KoLeoLoss()(views[1]),
    }


@pytest.mark.parametrize("passes", [1, 5])
def test_each_loss_and_all_gradients_are_lightlys(job, tmp_path, monkeypatch, passes):
    saved(tmp_path / "start", describe("ViT-Ti/8", resolution=32, classes=0, **TRANSFORMER))
    task = task_of(job(start=tmp_path / "start"), tmp_path / "trial")
    inputs = first_inputs(task)
    batch = inputs.tensors | {"weights": inputs.weights}
    with learner_of(task) as learner:
        monkeypatch.setattr(learner.optimizer, "update", lambda _: torch.zeros(()))
        total, count, _, *parts = learner.step(1, batch, passes)
    model, ours = learner.replica.model, dict(zip(learner.part_names, parts, strict=True))
    masks = torch.from_numpy(hidden_patches(model, learner._context_at(1, 22)))
    theirs = lightlys_losses(model, batch, masks)
    for name, loss in theirs.items():
        assert (ours[name] / count).item() == pytest.approx(loss.item(), abs=1e-5), name
    expected = theirs["dino_loss"] + theirs["ibot_loss"] + 0.1 * theirs["koleo_loss"]
    assert (total / count).item() == pytest.approx(expected.item(), abs=1e-5)
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(expected, trained)
    for parameter, gradient in zip(trained, gradients, strict=True):
        assert (parameter.grad - gradient).abs().max() <= 1e-5 * max(1, gradient.abs().max())
    assert max(each.abs().max() for each in gradients) > 0.01


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.chaos)


@pytest.mark.parametrize(
    ("workers", "execution", "optimizer", "batch_size"),
    [
        (3, Execution(parallel="fsdp", micro_batch_size=4), "adamw", 22),
        (3, Execution(parallel="ddp", micro_batch_size=1, activation_checkpointing=True), "sgd", 4),
        *(
            slow(4, Execution(parallel="hsdp", micro_batch_size=4, activation_checkpointing=True), name, 22)
            for name in OPTIMIZERS
        ),
        slow(2, Execution(parallel="ddp", micro_batch_size=6, compile=True), "adamw", 22),
    ],
)
def test_one_worker_and_several_give_one_curve_through_a_kill(job, tmp_path, workers, execution, optimizer, batch_size):
    settings = {"checkpoint_every": 4, "stochastic_depth": 0.1, "dropout": 0.1, "batch_size": batch_size}
    settings |= {"probes": PROBE, "keep_best": "test/knn_top1", "optimizer": {"name": optimizer, "lr": 3e-4}}
    one = task_of(job(**settings), tmp_path / "one")
    killed, unbroken = (dataclasses.replace(one, folder=f"{one.folder}-{each}", execution=execution) for each in "ab")
    with contextlib.suppress(FileNotFoundError):  # of the result, which killed workers do not leave
        local.together(workers, run_until_killed, killed)
    assert checkpoint_store.latest(f"{killed.folder}/checkpoints").step == 4
    local.together(workers, run_all, [killed, unbroken])
    with local.alone() as world:
        local.run(one, world)
    print("largest difference", max(abs(curve(one.folder)[step] - loss) for step, loss in curve(killed.folder).items()))
    assert curve(killed.folder) == pytest.approx(curve(one.folder), abs=1e-4)
    assert curve(killed.folder) == curve(unbroken.folder)
    weights = [load_file(f"{task.folder}/weights/model.safetensors") for task in (killed, unbroken)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_the_teacher_is_the_students_average_and_is_what_is_saved(job, tmp_path):
    task = task_of(job({"momentum": 0.9}, steps=1, optimizer={"lr": 0.01, "warmup_steps": 1}), tmp_path)
    inputs = first_inputs(task)
    with learner_of(task) as learner:
        before = {name: tensor.clone() for name, tensor in learner.weights().items()}
        learner.step(1, inputs.tensors | {"weights": inputs.weights})
        student = learner.weights()
        local.run(task, learner.replica.world)
    assert (student["positions"] - before["positions"]).abs().max() > 1e-3
    expected = {name: 0.9 * before[name] + 0.1 * student[name] for name in before}
    torch.testing.assert_close(load_file(tmp_path / "weights/model.safetensors"), expected, atol=1e-6, rtol=0)


def test_from_weights_the_heads_learn_first_and_the_rate_is_low(job, tmp_path):
    saved(tmp_path / "start", describe("ViT-Ti/8", resolution=32, classes=0, **TRANSFORMER))
    task = task_of(job(start=tmp_path / "start", steps=10), tmp_path / "trial")
    inputs, moved = first_inputs(task), []
    with learner_of(task) as learner:
        watched = [learner.replica.backbone.network.positions, learner.replica.model["heads"]["image"].layers[0].weight]
        for step in range(1, 4):
            before = [each.detach().clone() for each in watched]
            learner.step(step, inputs.tensors | {"weights": inputs.weights})
            moved.append([not torch.equal(*pair) for pair in zip(before, watched, strict=True)])
    assert moved == [[False, True], [False, True], [True, True]]
    for batch_size, rate in {256: 1e-4, 4096: 2e-4}.items():
        assert trial_of(job(start=tmp_path / "start", batch_size=batch_size)).task.training.optimization.lr == rate


def dinov2_with_registers():
    config = transformers.Dinov2WithRegistersConfig(**libraries.SIZES, num_register_tokens=2)
    return transformers.Dinov2WithRegistersModel(config)


def dinov3():
    return transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**libraries.TOWER, num_register_tokens=2))


def of_timm(name):
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32}
    return lambda: timm.create_model(name, num_classes=0, **sizes)


BACKBONES = {
    "DINOv2": (libraries.dinov2, True),
    "DINOv2 with registers": (dinov2_with_registers, True),
    "DINOv3": (dinov3, True),
    "timm's DINOv2 with registers": (of_timm("vit_small_patch14_reg4_dinov2"), True),
    "timm's DINOv3": (of_timm("vit_small_patch16_dinov3"), True),
    "ResNet": (libraries.resnet, False),
    "timm's ResNet": (libraries.timm_resnet, False),
}


@pytest.mark.parametrize(("make", "has_ibot"), BACKBONES.values(), ids=BACKBONES)
def test_a_librarys_backbone_adapts_and_goes_back_to_its_library(job, local_run, tmp_path, make, has_ibot):
    from vitrail.jobs.commands.weights import Format, export

    original = libraries.save(make, tmp_path / "start")
    settings = {"steps": 3, "batch_size": 6, "optimizer": {"lr": 1e-2}}
    stage = local_run(job({"momentum": 0.5}, start=tmp_path / "start", **settings))["stages"]["pre"]
    assert ("train/ibot_loss" in journal.history(stage["folder"])) == has_ibot
    is_transformers = isinstance(original, transformers.PreTrainedModel)
    export(stage["weights"], str(tmp_path / "exported"), Format.transformers if is_transformers else Format.timm)
    with torch.no_grad():
        if is_transformers:
            theirs = transformers.AutoModel.from_pretrained(tmp_path / "exported").eval()(images()).pooler_output
        else:
            theirs = timm.create_model(f"local-dir:{tmp_path}/exported", pretrained=True).eval()(images())
        ours, before = (vitrail.model.load(str(at)).features(images()) for at in (stage["weights"], tmp_path / "start"))
    torch.testing.assert_close(ours, theirs.flatten(1), atol=1e-5, rtol=1e-4)
    assert (ours - before).abs().max() > 1e-3


def test_it_logs_its_parts_probes_from_step_0_and_draws_the_patches(job, local_run, tmp_path):
    stage = local_run(job(probes=PROBE))["stages"]["pre"]
    history = journal.history(stage["folder"])
    parts = "dino_loss", "ibot_loss", "koleo_loss", "target_entropy", "effective_rank", "spread"
    assert all(len(history[f"train/{part}"]) == 8 for part in parts)
    assert list(history["test/knn_top1"]) == [0, 4, 8]
    pictures = sorted(file.name for file in Path(stage["folder"], "pictures").iterdir())
    assert pictures == ["components-0000000.png", "components-0000008.png"]
    write_report([str(tmp_path / "out")])
    page = (tmp_path / "out/report.html").read_text()
    assert "Before training" in page and "After step 8" in page


def test_keep_best_gives_back_the_first_weights_if_training_only_harms_them(job, local_run, tmp_path):
    labelled = digits_job(Path(job()["datasets"]["train"]).parent, tmp_path / "labelled", resolution=32, steps=80)
    labelled["stages"]["pre"] |= {"model": TINY | {"name": "ViT-Ti/8", "pre_logits": False}, "optimizer": {"lr": 3e-3}}
    start = local_run(labelled)["stages"]["pre"]["weights"]
    settings = {"steps": 4, "probes": PROBE, "keep_best": "test/knn_top1", "optimizer": {"lr": 0.3}}
    stage = local_run(job({"momentum": 0, "heads_first_steps": 0}, start=start, **settings))["stages"]["pre"]
    assert stage["best_step"] == 0
    kept, first = (load_file(f"{folder}/model.safetensors") for folder in (stage["weights"], start))
    torch.testing.assert_close(kept, {name: first[name] for name in kept}, atol=0, rtol=0)


def test_a_collapse_stops_the_run_at_one_step_and_keeps_the_last_good_weights(job, local_run, tmp_path, monkeypatch):
    real = losses.rank_and_spread

    def collapsing(features, weights, context):
        return real(features if context.step <= 10 else features[:1] + 1e-4 * features, weights, context)

    monkeypatch.setattr(losses, "rank_and_spread", collapsing)
    kept = []
    for name, pause_after in {"unbroken": None, "resumed": 12}.items():
        settings = job(steps=40) | {"output": str(tmp_path / name)}
        local_run.pause_after = pause_after
        if pause_after:
            with pytest.raises(Stopped):
                local_run(settings)
        with pytest.raises(Diverged, match=r"(?s)collapsed by step 15.*last good weights, of step 10, are in"):
            local_run(settings)
        kept.append(vitrail.model.load(str(tmp_path / name / "stages/pre/1/last-good-weights")).state_dict())
    torch.testing.assert_close(*kept, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("objective", "settings", "message"),
    [
        ({}, {"ema": 0.99}, "the saved weights are the teacher's"),
        ({}, {"cuda_graphs": True}, "`cuda_graphs` does not go with"),
        ({}, {"augment": {"mixup": 0.2}}, "one view of each image"),
        ({}, {"patch_dropout": 0.2}, "iBOT needs every patch"),
        ({}, {"eval": ["test"]}, "eval"),
        ({"local_resolution": 15}, {}, "Set `objective.local_resolution` to 16"),
        ({"heads_first_steps": 8}, {}, "the backbone would never learn"),
        ({"ibot": 1}, {"model": {"name": "R26x1", "stages": [1, 1], "stem_width": 32}}, "objective.ibot: 0"),
    ],
)
def test_what_cannot_work_is_refused(job, objective, settings, message):
    with pytest.raises(UserError, match=message):
        trial_of(job(objective, **settings))


def test_augment_keys_hold_for_every_view_and_the_rest_are_dinos(job):
    views = trial_of(job(augment={"color_jitter": False, "grey": 0.5})).task.training.sampler.spec.views
    assert {name: view.shape for name, view in views.items()} == {
        "global_1": (32, 32, 3),
        "global_2": (32, 32, 3),
        "local": (3, 16, 16, 3),
    }
    found = [(bool(t.color_jitter), t.grey, t.blur.chance, t.solarise) for t in (v.transforms for v in views.values())]
    assert found == [(False, 0.5, 0, 0), (False, 0.5, 0.9, 0.2), (False, 0.5, 0.5, 0)]


def test_every_view_of_an_image_differs(job):
    batch = first_inputs(trial_of(job()).task).tensors
    assert not torch.equal(batch["global_1"][0], batch["global_2"][0])
    assert not any(torch.equal(*pair) for pair in itertools.combinations(batch["local"][0], 2))
