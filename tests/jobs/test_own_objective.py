"""A user's own objective: the SimCLR of docs/extending.md against lightly, and the mistakes that are named."""

import contextlib
import dataclasses
import pickle
import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.examples import python_example
from tests.jobs import local
from tests.jobs.samples import TINY, curve, digits_job, first_inputs, save, task_of, trial_of
from tests.jobs.test_objectives import run_all, run_until_killed
from tests.model.miniatures import miniature, saved
from vitrail.errors import UserError
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.output import journal
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.submission.upload import named_code
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import new_learner
from vitrail.model.training import checkpoint_store
from vitrail.model.training.settings import Execution
from vitrail.pipeline.loading.local import read

SIMCLR = python_example("simclr.py")


@pytest.fixture
def job_file(drawn, tmp_path):
    """Returns a function that writes a job, and its objective's module beside it."""

    def write(code=SIMCLR, objective=None, **settings):
        (tmp_path / "simclr.py").write_text(code)
        stage = {"model": TINY | {"name": "ViT-Ti/8"}, "resolution": 32, "batch_size": 22, "steps": 8, "eval": []}
        stage |= {"augment": {"color_jitter": 0.4}, "optimizer": {"lr": 1e-3}, "stochastic_depth": 0.1}
        stage["objective"] = {"factory": "simclr:SimCLR", "temperature": 0.2, "width": 16} | (objective or {})
        return save(digits_job(drawn, tmp_path / "out", **stage | settings), tmp_path / "job.yaml")

    return write


@pytest.mark.parametrize("passes", [1, 5])
def test_the_loss_and_its_gradients_are_lightlys(job_file, monkeypatch, passes):
    from lightly.loss import NTXentLoss

    task = trial_of(job_file(stochastic_depth=0)).task
    inputs = first_inputs(task)
    with local.alone() as world:
        learner = new_learner(task, task.training, WorkerContext(world, read, local.Reporter()))
        monkeypatch.setattr(learner.optimizer, "update", lambda _: torch.zeros(()))
        total, count, *_ = learner.step(1, inputs.tensors | {"weights": inputs.weights}, passes)
    model = learner.replica.model
    views = (model["projector"](model.backbone(view)) for view in inputs.tensors["views"].unbind(1))
    expected = NTXentLoss(temperature=0.2)(*views)
    assert (total / count).item() == pytest.approx(expected.item(), abs=1e-5)
    ours, theirs = [each.grad for each in model.parameters()], torch.autograd.grad(expected, list(model.parameters()))
    assert max(each.abs().max() for each in theirs) > 0.01
    torch.testing.assert_close(ours, list(theirs), atol=1e-5, rtol=1e-5)


LEARNT_TEMPERATURE = """
class Learnt(SimCLR):
    def build(self, backbone, sources):
        modules = super().build(backbone, sources)
        modules["sharpness"] = nn.Linear(1, 8)  # which only the loss uses
        return modules

    def loss(self, model, batch, context):
        losses, parts = super().loss(model, batch, context)
        return losses * model["sharpness"](losses[:, None]).sigmoid().mean(1), parts
"""


def with_path(world, folder, function, *arguments):
    """The tasks come pickled, since their objective's module lies beside the job."""
    sys.path.insert(0, folder)
    function(world, *map(pickle.loads, arguments))


@pytest.mark.parametrize(
    ("workers", "execution", "name", "batch_size"),
    [
        (3, Execution(parallel="fsdp", micro_batch_size=4), "SimCLR", 22),
        (3, Execution(parallel="ddp", micro_batch_size=1, activation_checkpointing=True), "Learnt", 3),
        pytest.param(4, Execution(parallel="hsdp", micro_batch_size=4), "Learnt", 22, marks=pytest.mark.chaos),
    ],
)
def test_one_worker_and_several_give_one_curve_through_a_kill(job_file, tmp_path, workers, execution, name, batch_size):
    objective = {"factory": f"simclr:{name}"}
    file = job_file(SIMCLR + LEARNT_TEMPERATURE, objective, checkpoint_every=4, batch_size=batch_size)
    one = task_of(file, tmp_path / "one")
    killed, unbroken = (dataclasses.replace(one, folder=f"{one.folder}-{each}", execution=execution) for each in "ab")
    with contextlib.suppress(FileNotFoundError):  # of the result, which killed workers do not leave
        local.together(workers, with_path, str(tmp_path), run_until_killed, pickle.dumps(killed))
    assert checkpoint_store.latest(f"{killed.folder}/checkpoints").step == 4
    local.together(workers, with_path, str(tmp_path), run_all, pickle.dumps([killed, unbroken]))
    with local.alone() as world:
        local.run(one, world)
    print("largest difference", max(abs(curve(one.folder)[step] - loss) for step, loss in curve(killed.folder).items()))
    assert curve(killed.folder) == pytest.approx(curve(one.folder), abs=1e-4)
    weights = [load_file(f"{task.folder}/weights/model.safetensors") for task in (killed, unbroken)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_it_learns_logs_its_parts_and_is_known_by_its_code(job_file, local_run, tmp_path):
    settings = {"steps": 40, "augment": {"crop_area": [0.5, 1]}}
    file = job_file(**settings)
    stage = local_run(file)["stages"]["pre"]
    history = journal.history(stage["folder"])
    losses, matched = (list(history[f"train/{name}"].values()) for name in ("loss", "matched"))
    assert sum(losses[-10:]) < sum(losses[:10]) and sum(matched[-10:]) > sum(matched[:10])
    assert not any("projector" in name for name in load_file(f"{stage['weights']}/model.safetensors"))
    assert local_run(job_file(SIMCLR + "# a comment", **settings))["stages"]["pre"]["reused"]
    assert list(named_code(load_job(file).factories(), tmp_path)) == ["simclr.py"]

    local_run.pause_after = 2
    with pytest.raises(Stopped):
        local_run(job_file())
    with pytest.raises(UserError, match=r"objective_code.*simclr"):
        local_run(job_file(SIMCLR.replace("nn.ReLU", "nn.GELU")))
    with pytest.raises(UserError, match=r"objective\.temperature: 0\.2 -> 0\.1"):
        local_run(job_file(objective={"temperature": 0.1}))


WITH_A_TEACHER = """
from torch import nn
from vitrail.model import Objective

class SimCLR(Objective):
    def __init__(self, **_):
        pass

    def build(self, backbone, sources):
        return nn.ModuleDict({"projection": nn.Linear(backbone.width, sources["guide"].width)})

    def forward_teacher(self, model, batch, context):
        return {"wanted": model["guide"].forward_features(batch["image"]).patches.mean(1)}

    def forward(self, model, batch, context):
        return {"found": model["projection"](model.backbone.features(batch["image"]))}

    def loss(self, model, batch, context):
        return (batch["found"] - batch["wanted"]).square().mean(1), {}
"""


def test_its_sources_are_frozen_networks_that_the_job_names(job_file, local_run, tmp_path):
    saved(tmp_path / "guide", miniature("resnet"))
    file = job_file(WITH_A_TEACHER, {"sources": {"guide": "./guide"}}, optimizer={"lr": 1e-2})
    losses = curve(local_run(file)["stages"]["pre"]["folder"])
    assert losses[8] < losses[1] and local_run.tasks[0].sources["guide"].location == str(tmp_path / "guide")


def test_the_example_has_about_forty_lines_and_runs_alone(tmp_path):
    (tmp_path / "simclr.py").write_text(SIMCLR)
    assert runpy.run_path(str(tmp_path / "simclr.py"))["SimCLR"].coupled and len(SIMCLR.splitlines()) <= 45


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch\n", "import torc\n", "Cannot import the objective simclr:SimCLR"),
        ("(Objective)", "", "must be a subclass of vitrail.model.Objective"),
        ("def forward", "def foward", "needs a method `forward"),
        ("temperature=", "heat=", r"does not take its settings \(temperature, width\)"),
        ("count=2", "count=0", "count of the view `views`"),
        ('BatchSpec({"views": replace(image, count=2)})', "image", "must return a BatchSpec"),
        (
            "nn.Linear(hidden, self.width)",
            "nn.Linear(3, self.width)",
            r"SimCLR.forward fails \(.*simclr.py, line \d+\)",
        ),
        ("projected.unflatten(0, (-1, 2))", "projected", "must have a row for each of the 4 images"),
        ('batch["views"].flatten(0, 1)', 'torch.cat(batch["views"].unbind(1))', "changes with the other images in"),
        ("nn.ReLU()", "nn.Dropout()", "draw only with `context.uniform`"),
        ("coupled = True", "coupled = False", "sets `coupled = True`"),
        ("context.slots", "torch.arange(len(own))", "find one's own by `context.slots`"),
        ("losses.mean(1)", "losses.mean()", "Take no mean"),
        ("losses.mean(1)", "losses.mean(1).detach()", "has no gradient"),
        ('"matched"', '"lr"', "cannot be named 'lr'"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(job_file, old, new, message):
    assert old in SIMCLR
    with pytest.raises(UserError, match=message):
        trial_of(job_file(SIMCLR.replace(old, new)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cuda_graphs": True}, "cannot record"),
        ({"augment": {"mixup": 1}}, "one view"),
        ({"eval": ["test"]}, "needs a head"),
    ],
)
def test_keys_that_do_not_go_with_it_are_refused(job_file, settings, message):
    with pytest.raises(UserError, match=message):
        trial_of(job_file(**settings))


def test_an_objective_that_plans_by_copying_itself_is_still_checked_and_named(job_file):
    copying = SIMCLR + "\n    def for_length(self, steps):\n        return type(self)(self.temperature, self.width)\n"
    objective = trial_of(job_file(copying)).task.training.objective
    assert objective.name == "simclr:SimCLR"
    assert objective.settings() == {"factory": "simclr:SimCLR", "temperature": 0.2, "width": 16}
    with pytest.raises(UserError, match="Take no mean"):
        trial_of(job_file(copying.replace("losses.mean(1)", "losses.mean()")))


def test_batch_normalisation_in_its_head_takes_the_whole_batch(job_file):
    code = SIMCLR.replace("nn.ReLU()", "nn.BatchNorm1d(hidden)")
    assert trial_of(job_file(code)).task.training.needs_whole_batch
    with pytest.raises(UserError, match="needs the whole batch in one pass"):
        trial_of(job_file(code, micro_batch_size=4))
