"""A job runs the user's code as it is on disk, whatever this process has imported before."""

import importlib
import json
import os
import py_compile
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn

from tests.jobs.conftest import local_run  # noqa: F401
from tests.jobs.local import alone
from tests.model.miniatures import images
from tests.model.test_checkpoint import save, save_as_format_1
from tests.pins import write_data
from vitrail.model.families import describe
from vitrail.model.families.external import user_code
from vitrail.model.families.external.user_code import source_digests
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training import checkpoint_load
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner
from vitrail.model.weights.card import new_card

NETWORK = """
from torch import nn
from mine_sizes import WIDTH

class Net(nn.Sequential):
    def __init__(self, classes, resolution):
        super().__init__(nn.Flatten(), nn.Linear(3 * resolution**2, WIDTH))
        self.head = nn.Linear(WIDTH, classes)
"""


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    yield
    for name in [name for name in sys.modules if name.startswith("mine")]:
        user_code._forget(name)


def write(folder, files):
    """A file that is there already keeps its time, so an edit of the same size leaves Python's bytecode in use."""
    for name, text in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        before = file.stat() if file.exists() else None
        file.write_text(text)
        if before:
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_each_job_trains_its_own_network_and_sees_an_edit(local_run, tmp_path):  # noqa: F811
    stage = {"kind": "pretrain", "model": {"factory": "mine:Net"}, "train": "all", "resolution": 8, "steps": 1}
    job = {
        "name": "own",
        "datasets": {"all": write_data(tmp_path / "data")},
        "stages": {"pre": stage | {"batch_size": 2}},
    }

    def trained(folder, width):
        write(tmp_path / folder, {"mine.py": NETWORK, "mine_sizes.py": f"WIDTH = {width}", "job.yaml": json.dumps(job)})
        result = local_run(tmp_path / folder / "job.yaml")["stages"]["pre"]
        return load_file(f"{result['weights']}/model.safetensors")["head.weight"].shape[1], result["reused"]

    assert trained("a", 4) == (4, False)
    assert trained("b", 5) == (5, False)
    assert trained("a", 4) == (4, True)
    assert trained("a", 6) == (6, False)


@pytest.mark.parametrize(
    ("function", "files", "edited"),
    [
        ("mine:f", {"mine.py": "from mine_b import X\ndef f(): return X"}, "mine_b.py"),
        ("mine:f", {"mine.py": "def f():\n    import mine_b\n    return mine_b.X"}, "mine_b.py"),
        ("mine:f", {"mine.py": "b = __import__('mine_b')\ndef f(): return b.X"}, "mine_b.py"),
        ("mine.a:f", {"mine/__init__.py": "", "mine/a.py": "from . import b\ndef f(): return b.X"}, "mine/b.py"),
        ("mine.c.a:f", {"mine/c/a.py": "from mine.b import X\ndef f(): return X"}, "mine/b.py"),
    ],
    ids=["constant", "inside-a-function", "by-name", "package", "namespace-package"],
)
def test_the_code_and_its_digest_follow_an_edit_and_another_folder(tmp_path, function, files, edited):
    digests = []
    for folder, value in (("a", 1), ("a", 2), ("b", 3), ("a", 1)):
        write(tmp_path / folder, files | {edited: f"X = {value}"})
        user_code.use_job_folder(str(tmp_path / folder), first=True)
        digests.append(user_code.source_digests(function))
        assert user_code.resolve(function)() == value
    assert digests[0] == digests[3] and digests[0] != digests[1] != digests[2]
    assert user_code.resolve(function) is user_code.resolve(function)


def test_a_worker_sees_an_edit_that_kept_the_time_and_the_size(tmp_path):
    def in_a_new_process():
        return subprocess.check_output([sys.executable, "-c", "import mine; print(mine.X)"], cwd=tmp_path, text=True)

    write(tmp_path, {"mine.py": "X = 1"})
    assert in_a_new_process() == "1\n"
    write(tmp_path, {"mine.py": "X = 2"})
    user_code.use_job_folder(str(tmp_path), first=True)
    user_code.source_digests("mine:X")
    assert in_a_new_process() == "2\n"


def test_a_module_that_the_users_program_imported_is_not_trusted_after_an_edit(tmp_path):
    write(tmp_path, {"mine.py": "X = 1"})
    sys.path.insert(0, str(tmp_path))
    importlib.import_module("mine")
    write(tmp_path, {"mine.py": "X = 2"})
    assert user_code.resolve("mine:X") == 2


def test_a_job_never_gets_the_module_of_an_earlier_job(tmp_path):
    write(tmp_path, {"a/mine.py": "import mine_b\nX = 1", "a/mine_b.py": "", "b/mine.py": "import mine_b\nX = 2"})
    user_code.use_job_folder(str(tmp_path / "a"), first=True)
    assert user_code.resolve("mine:X") == 1
    for folder in ("b", "c"):
        user_code.use_job_folder(str(tmp_path / folder), first=True)
        with pytest.raises(ModuleNotFoundError):
            user_code.resolve("mine:X")


def timm_vit(classes, resolution):
    return timm.create_model("deit_tiny_patch16_224", num_classes=classes, img_size=resolution, depth=1, embed_dim=12)


class AroundTimm(nn.Module):
    def __init__(self, classes, resolution):
        super().__init__()
        self.body, self.norm, self.head = timm_vit(0, resolution), nn.BatchNorm1d(12), nn.Linear(12, classes)

    def forward(self, images):
        return self.head(self.norm(self.body(images)))


@pytest.mark.parametrize("factory", ["timm_vit", "AroundTimm"])
def test_a_factorys_timm_model_brings_its_mean(factory):
    a = describe(None, classes=3, resolution=32, factory=f"{__name__}:{factory}")
    assert (new_card(a).mean, new_card(a).std) == (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    assert new_card(a, mean=(0.1, 0.2, 0.3)).mean == (0.1, 0.2, 0.3)


def test_the_moving_average_takes_in_a_factorys_batch_norm():
    a = describe(None, classes=3, resolution=32, factory=f"{__name__}:AroundTimm")
    with alone() as world:
        replica = load_replica(a, initial_tensors(a, 0), Execution(), world)
        learner, seen = Learner(replica, Optimization(steps=2, ema=0.5), ClassificationLoss(), 3), []
        for step in (1, 2):
            learner.step(step, {"image": step * images(), "targets": torch.eye(3), "weights": torch.ones(3)})
            seen.append(replica.network.norm.running_mean.clone())
        with learner.final_weights():
            torch.testing.assert_close(replica.network.norm.running_mean, (seen[0] + 2 * seen[1]) / 3)
    assert not torch.allclose(*seen)


@pytest.mark.parametrize("write_checkpoint", [save, save_as_format_1])
def test_a_checkpoint_with_no_average_of_the_statistics_resumes(tmp_path, write_checkpoint):
    stored = {"network.norm.running_mean": torch.tensor([1.0, 2.0]), "average.norm.weight": torch.tensor([3.0, 4.0])}
    state = {name: torch.zeros(2) for name in (*stored, "average.norm.running_mean")}
    with alone() as world:
        write_checkpoint(tmp_path, world, [1], lambda _: stored)
        assert checkpoint_load.resume(str(tmp_path), state, world, print).step == 1
    torch.testing.assert_close(state, stored | {"average.norm.running_mean": stored["network.norm.running_mean"]})


def test_workers_that_collide_in_writing_bytecode_still_run_the_current_source(tmp_path, monkeypatch):
    def collide(*_, **__):
        raise FileExistsError

    file = tmp_path / "collided.py"
    file.write_text("def build(): return 1")
    py_compile.compile(file)
    written = file.stat()
    file.write_text("def build(): return 2")
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))  # so Python would trust the old bytecode
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(py_compile, "compile", collide)
    assert source_digests("collided:build") and sys.modules.pop("collided").build() == 2
