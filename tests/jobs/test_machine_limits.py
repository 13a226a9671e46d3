"""A job on a machine as users have it: few open files, some of the cores, and a folder with any name."""

import json
import os
import resource
import shutil
import subprocess
import sys

import pytest

from tests.jobs.driver import COMMAND, environment
from tests.jobs.samples import augmented_job, save, trial_of
from vitrail.jobs.task import WorkerConfig
from vitrail.jobs.worker.share import Seat, take_share

ODD_NAME = "10:30 a::b ${x} {1,2} [3]"

# A user's network, which notes what the worker that trains it has been given.
NETWORK = """
import json, resource, sys
from pathlib import Path
import psutil, torch

class Net(torch.nn.Module):
    def __init__(self, classes, resolution):
        super().__init__()
        self.head = torch.nn.Linear(3, classes)

    def forward(self, images):
        if "ray" in sys.modules and "RayTrainWorker" in psutil.Process().cmdline()[0]:
            ray = sys.modules["ray"]
            driver = psutil.Process().parent().parent()
            [raylet] = [each for each in driver.children(recursive=True) if each.name() == "raylet"]
            facts = {
                "limits": [each.rlimit(resource.RLIMIT_NOFILE)[0] for each in (raylet, psutil.Process())],
                "cpus": ray.cluster_resources()["CPU"],
                "threads": torch.get_num_threads(),
            }
            Path(__file__).with_name("facts.json").write_text(json.dumps(facts))
            note_readers()
        return self.head(images.mean((2, 3)))

def note_readers():
    import gc
    from vitrail.pipeline.sampling.sampler import StreamOptions

    readers = [each.readers for each in gc.get_objects() if type(each) is StreamOptions]
    Path(__file__).with_name("readers.json").write_text(json.dumps(readers))
"""


@pytest.mark.ray
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_job_under_ulimit_and_taskset_in_an_odd_folder_of_a_kubernetes_pod(drawn, tmp_path):
    folder = tmp_path / ODD_NAME
    shutil.copytree(drawn / "train", folder / "train")
    (folder / "network.py").write_text(NETWORK)
    job = augmented_job(drawn, "out", model={"factory": "network:Net"}, steps=1, stochastic_depth=0, eval=[])
    file = save(job | {"datasets": {"train": "train"}}, folder / "job.yaml")
    variables = environment(RAY_CLOUD_INSTANCE_ID="pod-0")  # no sign of an autoscaler, to wait for a GPU from
    del variables["VITRAIL_THREADS"]
    limited = ["sh", "-c", 'ulimit -Sn 1024 && exec taskset -c "$@"', "sh", str(max(os.sched_getaffinity(0)))]
    command = [*limited, *COMMAND, "run", file, "resources.wait_minutes=0"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr

    raised = min(65_536, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    assert json.loads((folder / "facts.json").read_text()) == {"limits": [raised, raised], "cpus": 1, "threads": 1}
    assert json.loads((folder / "readers.json").read_text()) == [2]  # one for the core, and one to spare


@pytest.mark.parametrize(
    "pattern", ["train", "train/*.tar", "*/shard-*.tar", "{train,absent}/*.tar", "train/*0.tar::train/*[12].tar"]
)
def test_the_name_of_the_jobs_folder_is_no_pattern(drawn, tmp_path, pattern):
    folder = tmp_path / ODD_NAME
    shutil.copytree(drawn / "train", folder / "train")
    job = augmented_job(drawn, "out", eval=[])
    job["datasets"] = {"train": {"shards": pattern, "skip_bad_shards": "absent" in pattern}}
    [dataset] = trial_of(save(job, folder / "job.yaml")).task.datasets
    assert dataset.index.samples == 600


@pytest.mark.parametrize(("limit", "readers"), [(65_536, 25), (1024, 8)])
def test_readers_stay_within_a_hard_limit_on_files(monkeypatch, limit, readers):
    import torch

    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    seat, said = Seat("gpu-7", 192, 2**40, 8, 8, gpu=True), []
    options = take_share(seat, WorkerConfig(1, torch.get_num_threads(), None, 512, None), list, said.append)
    assert options.readers == readers
    assert ["ulimit -Hn" in message for message in said] == ([True] if readers < 25 else [])
