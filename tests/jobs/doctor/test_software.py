import importlib.metadata
import subprocess
import sys

import pytest
import torch

from tests.jobs.doctor.machines import GIB, facts, machine
from vitrail.cluster.resources import Request
from vitrail.errors import UserError
from vitrail.jobs.preflight import before_run, software
from vitrail.jobs.preflight.facts import facts as real_facts


def test_the_facts_are_this_environments():
    found = real_facts()
    assert found["torch_cuda"] == torch.version.cuda
    assert all(found["packages"][name] == importlib.metadata.version(name) for name in ("numpy", "pillow", "s3fs"))


def test_the_facts_need_only_the_standard_library():
    script = f"import runpy; print(sorted(runpy.run_path({real_facts.__code__.co_filename!r})['facts']()['packages']))"
    assert subprocess.check_output([sys.executable, "-I", "-S", "-c", script], text=True) == "['python']\n"


def test_a_package_that_shadows_the_installed_one_is_seen(tmp_path, monkeypatch):
    own = real_facts()
    (tmp_path / "Pillow-9.0.dist-info").mkdir()
    (tmp_path / "Pillow-9.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: Pillow\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    check = software.versions(own, {"b": own, "c": real_facts()})
    assert check.status == "failed" and check.detail.startswith(f"c: pillow 9.0 (here {own['packages']['pillow']}).")
    assert "constraints.txt" in check.detail


@pytest.mark.parametrize(
    ("packages", "status", "words"),
    [
        ({"torch": "2.14.1+cpu"}, "ok", "alike on every node"),
        ({"htop": "1"}, "ok", "alike on every node"),
        ({"rich": "13.0"}, "warning", "b: rich 13.0 (here 14.0)"),
        ({"torch": "2.13.0"}, "failed", "b: torch 2.13.0 (here 2.14.1)"),
        ({"numpy": None}, "failed", "b: numpy missing"),
    ],
)
def test_versions(packages, status, words):
    check = software.versions(facts(), {"b": facts(packages)})
    assert check.status == status and words in check.detail


def test_many_nodes_with_one_fault_make_one_sentence():
    check = software.versions(facts(), {f"n{i}": facts({"numpy": "2.0"}) for i in range(32)})
    assert check.detail.startswith("n0, n1, n2, n3 and 28 more: numpy 2.0") and check.detail.count("numpy") == 1


@pytest.mark.parametrize(
    ("gpus", "changes", "status", "words"),
    [
        (8, {}, "ok", "580.65.06"),
        (8, {"driver": "535.1", "driver_cuda": 13000}, "ok", "runs CUDA 13.0"),  # by a compatibility package
        (8, {"torch_cuda": "12.8", "driver_cuda": 12020}, "ok", "runs CUDA 12.2"),
        (8, {"driver": "570.1", "driver_cuda": 12080}, "failed", "Install NVIDIA driver 580 or later"),
        (8, {"torch_cuda": "14.0"}, "failed", "Install a CUDA 14 driver"),
        (8, {"driver_cuda": None}, "failed", "LD_LIBRARY_PATH"),
        (8, {"torch_cuda": None}, "failed", "not built for CUDA"),
        (0, {}, "warning", "Ray has no GPU"),
        (0, {"driver": None, "driver_cuda": None}, "skipped", "needs NVIDIA driver 580"),
    ],
)
def test_the_driver(gpus, changes, status, words):
    check = software.driver([machine("a", gpus=gpus)], {"a": facts(**changes)})
    assert check.status == status and words in check.detail


def test_only_a_gpu_node_needs_a_compiler():
    found = dict.fromkeys("ab", facts(compiler_lacks=["a C compiler"]))
    assert software.compiler([machine("a")], found).status == "skipped"
    check = software.compiler([machine("a"), machine("b", gpus=1)], found)
    assert check.status == "warning" and check.detail.startswith("b: torch.compile lacks a C compiler")


@pytest.mark.parametrize(
    ("gpus", "size", "buffers", "status", "words"),
    [
        (8, 2 * GIB, GIB, "ok", "2,048 MiB"),
        (0, 64 * 2**20, 0, "warning", "--shm-size"),
        (8, GIB, 0, "warning", "NCCL"),
        (1, GIB, 2 * GIB, "warning", "buffer_mb"),
        (0, None, 0, "skipped", "no /dev/shm"),
    ],
)
def test_shared_memory(gpus, size, buffers, status, words):
    check = software.shared_memory(
        [machine("a", gpus=gpus, store=GIB)], {"a": facts(shared_memory=size)}, {"a": buffers}
    )
    assert check.status == status and words in check.detail


def test_run_refuses_only_a_job_that_no_gpu_could_run(caplog):
    old, machines = facts(driver_cuda=12040), [machine("a"), machine("b", gpus=8), machine("c", gpus=8)]
    with pytest.raises(UserError, match=r"b, c: .* Install NVIDIA driver 580"):
        before_run.judge(machines, facts(), {"b": old, "c": old}, [Request(None, None)])
    before_run.judge(machines, facts(), {"b": old, "c": old}, [Request(None, None, device="cpu")])
    before_run.judge(machines, facts(), {"b": facts({"rich": "1"}), "c": facts()}, [Request(None, None)])
    assert not caplog.messages
    before_run.judge(machines, facts(), {"b": facts({"numpy": "2.0"}), "c": old}, [Request(None, None)])
    assert [message.split()[:2] for message in caplog.messages] == [["versions:", "b:"], ["driver:", "c:"]]


def test_the_cards_and_torchs_kernels_are_asked_of_the_programs_that_know(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100-SXM2-16GB, 7.0'\necho 'NVIDIA L4, 8.9'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("vitrail.jobs.preflight.facts.ANSWER_SECONDS", 300)
    found = real_facts()
    assert found["cards"] == [("Tesla V100-SXM2-16GB", (7, 0)), ("NVIDIA L4", (8, 9))]
    assert found["torch_architectures"] == (torch._C._cuda_getArchFlags().split() if torch.version.cuda else [])


def test_run_refuses_a_card_that_torch_cannot_drive_unless_the_job_cannot_get_it():
    old = facts(cards=[("V100", (7, 0)), ("L4", (8, 9))], torch_architectures=["sm_75", "sm_80"])
    machines = [machine("a", gpus=8), machine("b", gpus=2)]
    with pytest.raises(UserError, match=r"b: torch 2.14.1\+cu130 has no kernels for the V100 .* CUDA 12.6"):
        before_run.judge(machines, facts(), {"b": old}, [Request(None, None)])
    before_run.judge(machines, facts(), {"b": old}, [Request(None, None, device="cpu")])
    before_run.judge([machine("b", gpus=1)], facts(), {"b": old}, [Request(None, None)])  # Ray sees only the L4
