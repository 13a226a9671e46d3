"""The cores that a process may use."""

import math
import os
import subprocess
import sys

import pytest

from vitrail.cluster import cores

V1 = {"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        pytest.param("0::/", {"cpu.max": "400000 100000\n"}, 4, id="a container"),
        pytest.param("0::/", {"cpu.max": "max 100000\n"}, math.inf, id="no quota"),
        pytest.param("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2, id="a parent's"),
        pytest.param("0::/a", {"b/cpu.max": "100000 100000"}, math.inf, id="another group's"),
        pytest.param("5:cpuset:/x\n4:cpu,cpuacct:/docker/a:b\n0::/", V1, 2.5, id="version 1, under the host's name"),
        pytest.param("1:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, math.inf, id="version 1, no quota"),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path / "membership", tmp_path) == quota


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(("allowed", "quota", "usable"), [(8, math.inf, 8), (192, 2.5, 2), (2, 16, 2), (8, 0.5, 1)])
def test_the_lesser_of_affinity_and_quota_is_usable(monkeypatch, allowed, quota, usable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert cores.usable_cores() == usable


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_command_for_ray_start_follows_taskset():
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-m", cores.__name__]
    assert subprocess.check_output(command, text=True) == "1\n"
