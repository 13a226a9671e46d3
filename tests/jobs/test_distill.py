"""`objective: distill` through whole jobs."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.jobs.samples import TINY, curve, digits_job, first_inputs, save, trial_of
from tests.model.miniatures import miniature, saved
from vitrail.errors import UserError
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.model.families.networks import initial_tensor
from vitrail.model.training import checkpoint_store
from vitrail.model.weights.store import open_weights

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)


def student(teacher, objective=None, **settings):
    stage = {"kind": "pretrain", "model": TINY | {"depth": 1}, "train": "web", "resolution": 8, "steps": 2}
    stage |= {"objective": {"name": "distill", "teacher": str(teacher)} | (objective or {}), "batch_size": 16}
    stage |= {"augment": {"crop": "none", "flip": False}, "log_every": 1} | settings
    return {key: value for key, value in stage.items() if (key, "from" in stage) != ("model", True)}


def job_of(data, output, **stages):
    job = digits_job(data, output)
    job["datasets"]["web"] = {"shards": str(data / "train"), "label": "none"}
    return job | {"stages": stages}


def divergence(ours, theirs, kind):
    if kind == "softmax":
        return F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean")
    pair = (torch.distributions.Bernoulli(logits=logits) for logits in (theirs, ours))
    return torch.distributions.kl_divergence(*pair).sum(1).mean()


@pytest.mark.parametrize(("side", "kind"), [(48, "softmax"), (16, "sigmoid"), (48, "features")])
def test_each_sees_the_same_crop_at_its_own_size_and_normalisation(local_run, cifar, tmp_path, side, kind):
    shape = miniature("resnet", resolution=side, classes=0 if kind == "features" else 10)
    names = tuple((cifar / "train/classnames.txt").read_text().split())
    head = {} if kind == "features" else {"loss": kind, "class_names": names}
    teacher = saved(tmp_path / "teacher", shape, mean=MEAN, std=STD, **head)
    network = saved(tmp_path / "student", miniature("vit", classes=10), class_names=names)
    stage = {"from": str(tmp_path / "student"), "resolution": 32, "augment": {"mixup": 1}, "train": "train", "steps": 1}
    stage |= {} if kind == "features" else {"head": "keep"}
    objective = {} if kind == "features" else {"temperature": 2, "label_weight": 0.25}
    result = local_run(job_of(cifar, tmp_path / "out", pre=student(tmp_path / "teacher", objective, **stage)))

    inputs = first_inputs(local_run.tasks[0])
    assert inputs.images.shape[-1] == max(side, 32)
    ours, theirs = (F.interpolate(inputs.images, size, mode="bilinear", antialias=True) for size in (32, side))
    theirs = teacher(((theirs + 1) / 2 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None])
    if kind == "features":
        projection = initial_tensor("objective.projection.weight", (theirs.shape[1], 32), 0)
        expected = F.mse_loss(network.features(ours) @ projection.T, theirs)
    else:
        logits, targets = network(ours), inputs.targets
        on_labels = F.cross_entropy(logits, targets)
        if kind == "sigmoid":
            on_labels = 10 * F.binary_cross_entropy_with_logits(logits, targets)
        expected = 0.75 * 4 * divergence(logits / 2, theirs / 2, kind) + 0.25 * on_labels
    assert curve(result["stages"]["pre"]["folder"])[1] == pytest.approx(expected.item(), rel=1e-5)


def test_a_student_learns_its_teachers_classes_with_no_labels(local_run, digits, tmp_path):
    teacher = digits_job(
        digits, tmp_path, steps=60, sweep={"optimizer.lr, steps": [[0, 1], [1e-2, 60]]}, select="test/top1"
    )
    small = student("big", eval=["test"], steps=60, batch_size=32, optimizer={"lr": 1e-2}, checkpoint_every=60)
    stages = local_run(job_of(digits, tmp_path, big=teacher["stages"]["pre"], small=small))["stages"]
    assert len(local_run.tasks) == 3 and local_run.tasks[2].sources["teacher"].location == stages["big"]["weights"]
    assert stages["small"]["metrics"]["test/top1"] > 0.7 * stages["big"]["metrics"]["test/top1"] > 0.3
    big, small = (open_weights(stage["weights"]).card for stage in stages.values())
    assert small.class_names == big.class_names and not small.architecture.pre_logits

    checkpoint = checkpoint_store.latest(f"{stages['small']['folder']}/checkpoints")
    own = load_file(f"{stages['small']['weights']}/model.safetensors")
    held = checkpoint.tensors.keys()
    patterns = "network.{}", "optimizer.{}.exp_avg", "optimizer.{}.exp_avg_sq"
    assert held == {pattern.format(name) for name in own for pattern in patterns}  # nothing of the teacher's


def test_a_swept_teacher_is_paired_with_what_descends_from_it(digits, tmp_path):
    big = digits_job(digits, tmp_path, sweep={"seed": [0, 1]})["stages"]["pre"]
    stages = {"big": big, "small": student("big"), "again": student("big", **{"from": "small"})}
    stages["either"] = student("big", sweep={"objective.teacher": ["big", "small"]})
    job = load_job(job_of(digits, tmp_path, **stages))
    trials = resolve(job, Assets(job))
    assert [trial.label for trial in trials["small"]] == ["big.seed=0", "big.seed=1"]
    assert [trial.parent for trial in trials["again"]] == trials["small"]
    assert [trial.follows["objective.teacher"] for trial in trials["again"]] == trials["big"]
    assert len({trial.label for trial in trials["either"]}) == 4


def test_the_teacher_counts_by_its_content_and_not_its_place(local_run, digits, tmp_path):
    saved(tmp_path / "a", miniature("vit", resolution=8))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    saved(tmp_path / "c", miniature("vit", resolution=8), mean=MEAN)
    saved(tmp_path / "d", miniature("vit", resolution=8, depth=1))
    file = save(job_of(digits, tmp_path / "out", pre=student("./a", steps=4)), tmp_path / "job.yaml")
    assert "stages.pre.objective.teacher" in load_job(file).relative_keys
    local_run.pause_after = 2
    with pytest.raises(Stopped):
        local_run(file)
    for other, change in {"c": r"objective\.teacher_model\.mean", "d": r"objective\.teacher: "}.items():
        with pytest.raises(UserError, match=change):
            local_run(file, f"stages.pre.objective.teacher=./{other}")
    assert local_run(file, "stages.pre.objective.teacher=./b")["stages"]["pre"]["folder"].endswith("/1")

    swept = {"objective": [{"name": "distill", "teacher": "./a"}], "seed, objective.teacher": [[0, "./b"]]}
    file = save(job_of(digits, tmp_path, pre=student("hf://org/name", sweep=swept)), file)
    assert {str(tmp_path / "a"), str(tmp_path / "b"), "hf://org/name"} < set(load_job(file).locations().values())


@pytest.mark.parametrize(
    ("classes", "objective", "settings", "message"),
    [
        (0, {"match": "logits"}, {}, "has no classifier, so no logits"),
        (0, {"temperature": 2}, {}, "softens logits"),
        (0, {}, {"eval": ["test"]}, "`eval` needs a head"),
        (10, {}, {"label_smoothing": 0.1}, "`label_smoothing` would do nothing"),
        (10, {}, {"loss": "sigmoid"}, "gives the network a softmax head"),
        (10, {"label_weight": 0.5}, {}, "web has no labels"),
        (5, {"label_weight": 0.5}, {"train": "train"}, "The labels cannot be used"),
        (10, {"teacher": "later"}, {}, "objective.teacher: no pretrain or finetune stage `later`"),
        (10, {"teacher": None}, {}, "objective.teacher"),
    ],
)
def test_mistakes_are_named(digits, tmp_path, classes, objective, settings, message):
    saved(tmp_path / "teacher", miniature("vit", resolution=8, classes=classes))
    with pytest.raises(UserError, match=message):
        trial_of(job_of(digits, tmp_path, pre=student(tmp_path / "teacher", objective, **settings)))
