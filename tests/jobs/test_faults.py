"""Real kills of real processes. After each, the same command must give the curve of an unbroken run."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests import nodes, servers
from tests.jobs import local
from tests.jobs.driver import Driver, saved_step, vitrail
from tests.jobs.samples import assert_same_curve, augmented_job, curve, save, summary_of, task_of
from tests.proxy import proxy
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.output.summary import Summary
from vitrail.model.training import checkpoint_store

OWN_NETWORK = {"model": {"factory": "tests.jobs.networks:build"}, "stochastic_depth": 0}
SLOW = {"VITRAIL_TEST_SLEEP": "0.05"}
HEAVY = {"VITRAIL_TEST_BALLAST": str(12_000_000)}  # 48 MB to save


def fault_job(drawn, tmp_path, **settings):
    settings = OWN_NETWORK | {"steps": 100, "batch_size": 30, "checkpoint_every": 10} | settings
    return augmented_job(drawn, tmp_path / "out", **settings) | {"workers": 2}


def unbroken(job, tmp_path, workers=2, stage="pre"):
    task = task_of(job, tmp_path / f"unbroken-{stage}", stage)
    local.together(workers, perform, task)
    return task.folder


def perform(world, task):
    local.run(task, world)


def assert_same_weights(folder, expected):
    ours, theirs = (load_file(f"{each}/weights/model.safetensors") for each in (folder, expected))
    for tensors in ours, theirs:
        tensors.pop("ballast", None)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_tracked_once(summary):
    from mlflow import MlflowClient

    client = MlflowClient(summary["tracking"]["uri"])
    runs = [each["mlflow_run_id"] for each in summary["stages"].values()]
    for run, stage in zip(runs, summary["stages"].values(), strict=True):
        steps = sorted(point.step for point in client.get_metric_history(run, "train/loss"))
        assert steps == list(range(1, stage["steps"] + 1))
    family = f"tags.mlflow.parentRunId = '{summary['mlflow_run_id']}'"
    children = client.search_runs([client.get_run(runs[0]).info.experiment_id], family)
    assert {child.info.run_id: child.info.status for child in children} == dict.fromkeys(runs, "FINISHED")


def reader_at_work(driver):
    with contextlib.suppress(psutil.Error, IndexError):
        return next((each for each in driver.roles()["reader"] if "Read" in each.cmdline()[0]), None)


def kill_in_mid_checkpoint(driver, checkpoints):
    """Freeze everything while a checkpoint has files and no marker, then kill it."""

    def torn():
        return [
            each
            for each in checkpoints.glob("step-*")
            if any(each.iterdir()) and not (each / checkpoint_store.MARKER).exists()
        ]

    while True:
        with contextlib.suppress(FileNotFoundError):  # an old checkpoint was being removed
            driver.wait_until(torn, "a checkpoint is being written", pause=0.002)
            frozen = driver.freeze()
            latest = checkpoint_store.latest(str(checkpoints))
            if latest and any(int(each.name.split("-")[1]) > latest.step for each in torn()):
                return driver.kill_everything()
            driver.thaw(frozen)


@pytest.mark.ray
def test_a_run_survives_ctrl_c_and_the_loss_of_a_worker_then_the_driver_then_everything(drawn, tmp_path):
    job = fault_job(drawn, tmp_path, steps=160)
    file, output = save(job, tmp_path / "job.yaml"), tmp_path / "out"
    with Driver(file, "stages.pre.checkpoint_every=1000", **SLOW, **HEAVY) as driver:
        driver.wait_until(lambda: "step 1/160" in driver.log, "the first step")
        os.killpg(driver.process.pid, signal.SIGINT)  # as a terminal does
        driver.finish(status=1)
        stopped_at = saved_step(output)
        assert f"Saved a checkpoint at step {stopped_at}." in driver.log and "Traceback" not in driver.log
        servers.wait_for(lambda: not driver.family(), "the driver's processes to follow it")
    assert 0 < stopped_at < 160 and summary_of(output)["stages"]["pre"]["stopped"]
    with Driver(file, **SLOW, **HEAVY) as driver:
        driver.wait_until(lambda: saved_step(output) > stopped_at, "a checkpoint")
        assert f"Resuming after step {stopped_at}." in driver.log
        driver.workers()[-1].kill()
        second = vitrail("run", file)
        assert second.returncode == 2 and "in use by another driver" in second.stderr
        driver.wait_until(lambda: driver.log.count("Resuming") == 2, "the restart")
        restarted_at = saved_step(output)
        driver.wait_until(lambda: saved_step(output) > restarted_at, "a checkpoint")
        assert "Restart 1 of 3" in driver.log
        driver.kill_driver()
        servers.wait_for(lambda: not driver.family(), "the driver's processes to follow it")
    with Driver(file, **SLOW, **HEAVY) as driver:
        driver.wait_until(lambda: "Resuming" in driver.log, "the resume")
        kill_in_mid_checkpoint(driver, output / "stages/pre/1/checkpoints")
    with Driver(file, **HEAVY) as driver:
        driver.finish()
    expected, summary = unbroken(job, tmp_path), summary_of(output)
    assert_same_curve(summary["stages"]["pre"]["folder"], curve(expected))
    assert_same_weights(summary["stages"]["pre"]["folder"], expected)
    assert_tracked_once(summary)


@pytest.mark.ray
def test_sigterm_to_all_saves_and_another_strategy_goes_on_through_a_failing_s3_and_a_frozen_reader(
    drawn, tmp_path, minio, bucket
):
    job = fault_job(drawn, tmp_path, steps=40, checkpoint_every=1000) | {"resources": {"readers": 1}}
    expected = curve(unbroken(job, tmp_path, workers=1))
    for split in ("train", "test"):
        job["datasets"][split] = f"{bucket}/{split}"
        for shard in (drawn / split).glob("*.tar"):
            storage.write(f"{bucket}/{split}/{shard.name}", shard.read_bytes())
    job["output"] = output = f"{bucket}/run"
    file = save(job, tmp_path / "job.yaml")
    with proxy(minio, delay=0.03, failures=0.05) as network:
        with Driver(file, "stages.pre.parallel=fsdp", AWS_ENDPOINT_URL=network.url, VITRAIL_TEST_SLEEP="0.2") as driver:
            driver.wait_until(lambda: "step 1/40" in driver.log, "the first step")
            driver.terminate_everything()
            driver.finish(status=1)
            assert f"Saved a checkpoint at step {saved_step(output)}." in driver.log and "Traceback" not in driver.log
        assert 0 < saved_step(output) < 40
        summary = Summary.open(output).snapshot()
        assert [(each["status"], each["stopped"]) for each in (summary, summary["stages"]["pre"])] == [
            ("pending", True)
        ] * 2
        slowly = "workers=1", "stall_seconds=12", "resources.buffer_mb=1"
        with Driver(file, *slowly, AWS_ENDPOINT_URL=network.url, **SLOW) as driver:
            reader = servers.wait_for(lambda: reader_at_work(driver), "a reader", 300, pause=0.05)
            reader.suspend()
            driver.finish()
            assert f"process {reader.pid}) has been stopped" in driver.log and not nodes.is_alive(reader)
        assert all(network.counts[fault] for fault in ("refused", "dropped", "cut"))
    assert_same_curve(f"{output}/stages/pre/1", expected)
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    fs, path = storage.filesystem(output)
    assert not [name for name in fs.find(path) if secret in fs.cat_file(name)]


def test_a_worker_that_does_not_see_the_output_says_so(tmp_path, monkeypatch):
    from vitrail.jobs.worker import main

    monkeypatch.setattr(main, "SHARING_SECONDS", -1)
    with pytest.raises(UserError, match=r"the node gpu-7 does not see .*/1\. Use S3"):
        main.check_shared(str(tmp_path / "1"), "gpu-7")


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "out").mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "disk", disk]).returncode
    ):
        pytest.skip(nodes.NEEDS_ROOT)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.ray
@pytest.mark.chaos
@pytest.mark.parametrize("room", [0, 2**20], ids=["no-room", "no-room-for-a-checkpoint"])
def test_a_full_disk_fails_clearly_and_leaves_the_last_checkpoint_good(drawn, tmp_path, small_disk, room):
    job = fault_job(drawn, tmp_path, steps=60, checkpoint_every=20)
    file, filler = save(job, tmp_path / "job.yaml"), small_disk / "filler"
    with Driver(file, **SLOW, **HEAVY) as driver:
        driver.wait_until(lambda: saved_step(small_disk), "a checkpoint")
        frozen = driver.freeze()  # or its own writes change the free space meanwhile
        with filler.open("wb") as opened:
            os.posix_fallocate(opened.fileno(), 0, shutil.disk_usage(small_disk).free - room)
        driver.thaw(frozen)
        driver.finish(status=1)
        assert "No space left" in driver.log and "Traceback" not in driver.log and "Restart" not in driver.log
    filler.unlink()
    with Driver(file, **HEAVY) as driver:
        driver.finish()
        assert "Resuming after step 20." in driver.log
    assert_same_weights(small_disk / "stages/pre/1", unbroken(job, tmp_path))


@pytest.mark.ray
@pytest.mark.chaos
def test_ctrl_c_saves_and_fsdp_on_two_resumes_as_ddp_on_three_until_restarts_run_out(drawn, tmp_path):
    job = fault_job(drawn, tmp_path, checkpoint_every=1000)
    file, output = save(job, tmp_path / "job.yaml"), tmp_path / "out"
    with Driver(file, "stages.pre.parallel=fsdp", **SLOW) as driver:
        driver.wait_until(lambda: "step 1/100" in driver.log, "the first step")
        os.killpg(driver.process.pid, signal.SIGINT)  # as a terminal does
        driver.finish(status=1)
    assert saved_step(output) and summary_of(output)["stages"]["pre"]["stopped"]
    with Driver(file, "workers=1", "max_restarts=0", **SLOW) as driver:
        driver.wait_until(lambda: "Resuming" in driver.log, "the resume")
        driver.workers()[0].kill()
        driver.finish(status=1)
        assert "max_restarts (0) is used up" in driver.log
    with Driver(file, "workers=3") as driver:
        driver.finish()
    assert_same_curve(output / "stages/pre/1", curve(unbroken(job, tmp_path)))


@pytest.mark.ray
@pytest.mark.chaos
@pytest.mark.timeout(3600)
def test_twenty_kills_at_random_moments_lose_nothing(drawn, tmp_path):
    steps, dice = 600, random.Random(0)
    job = fault_job(drawn, tmp_path, steps=steps, checkpoint_every=4) | {"max_restarts": 100}
    file, output, variables = (
        save(job, tmp_path / "job.yaml"),
        tmp_path / "out",
        SLOW | {"VITRAIL_TEST_BALLAST": "2000000"},
    )
    with contextlib.ExitStack() as drivers:
        driver = drivers.enter_context(Driver(file, **variables))
        for _ in range(20):
            victim, before = dice.choice(["worker", "driver", "everything"]), saved_step(output)
            if dice.random() < 0.25:  # while it starts
                time.sleep(dice.uniform(0, 12))
            else:
                driver.wait_until(lambda before=before: saved_step(output) > before, "progress")
                time.sleep(dice.uniform(0, 1.5))
            if victim == "worker":
                driver.wait_until(driver.workers, "a worker")
                with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                    dice.choice(driver.workers()).kill()
                servers.wait_for(lambda driver=driver: not driver.workers() or "Restart" in driver.log, "its end")
            else:
                driver.kill_driver() if victim == "driver" else driver.kill_everything()
                driver = drivers.enter_context(Driver(file, **variables))
            assert before <= saved_step(output) < steps
        driver.finish()
    expected, summary = unbroken(job, tmp_path), summary_of(output)
    assert_same_curve(summary["stages"]["pre"]["folder"], curve(expected))
    assert_same_weights(summary["stages"]["pre"]["folder"], expected)
    assert_tracked_once(summary)


@pytest.mark.ray
@pytest.mark.chaos
@pytest.mark.timeout(1800)
def test_two_nodes_that_share_only_s3_shrink_grow_drain_and_outlive_their_head(drawn, tmp_path, monkeypatch):
    job = fault_job(drawn, tmp_path, steps=500, optimizer={"lr": 3e-4}) | {"workers": {"min": 1, "max": 2}}
    job["resources"] = {"readers": 1}
    expected = curve(unbroken(job, tmp_path, workers=1))
    with (
        nodes.cluster(isolated=True, start=False) as cluster,
        servers.minio(tmp_path / "s3", cluster.host) as variables,
    ):
        cluster.add_node()  # before the AWS variables are set: they must reach the workers through the driver
        second = cluster.add_node()
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        storage.filesystem("s3://")[0].clear_instance_cache()
        bucket = servers.new_bucket()
        for split in ("train", "test"):
            job["datasets"][split] = f"{bucket}/{split}"
            for shard in (drawn / split).glob("*.tar"):
                storage.write(f"{bucket}/{split}/{shard.name}", shard.read_bytes())
        job["output"] = output = f"{bucket}/run"
        arguments = save(job, tmp_path / "job.yaml"), "--address", cluster.address

        def on_head(command, env, **options):
            own = {name: value for name, value in env.items() if name.startswith(("VITRAIL_T", "PYTHONPATH"))}
            return cluster.head.popen(command, env=own, **options)

        def advance(driver, starts):
            driver.wait_until(lambda: driver.log.count("Starting") == starts, f"start {starts}")
            before = saved_step(output)
            driver.wait_until(lambda: saved_step(output) > before, "progress", pause=0.5)

        with Driver(*arguments, popen=on_head, VITRAIL_TEST_SLEEP="0.2") as driver:
            advance(driver, 1)
            assert any("RayTrainWorker" in " ".join(process.cmdline()) for process in second.processes())
            second.kill()
            driver.wait_until(lambda: "Starting 1 CPU worker" in driver.log, "the job to go on alone")
            starts = driver.log.count("Starting")
            advance(driver, starts)
            second.start()
            advance(driver, starts + 1)
            assert "Saving, to grow" in driver.log and driver.log.rpartition("Starting")[2].startswith(" 2 CPU")
            drain(cluster, second)
            advance(driver, starts + 2)
            assert "given notice" in driver.log and driver.log.count("Restart") == 1
            second.kill()
            cluster.head.kill()
        cluster.head.start()
        with Driver(*arguments, popen=on_head) as driver:
            driver.finish()
        assert_same_curve(f"{output}/stages/pre/1", expected)
    storage.filesystem("s3://")[0].clear_instance_cache()


@pytest.mark.ray
@pytest.mark.chaos
def test_on_a_cluster_a_frozen_worker_or_reader_is_named_and_replaced_and_sigterm_to_a_worker_saves(drawn, tmp_path):
    job = fault_job(drawn, tmp_path, steps=200) | {"stall_seconds": 10, "resources": {"readers": 1, "buffer_mb": 1}}
    expected, output = curve(unbroken(job, tmp_path)), tmp_path / "out"
    with nodes.cluster(cpus=2) as cluster:
        arguments = save(job, tmp_path / "job.yaml"), "--address", cluster.address

        def victim(title):
            before = saved_step(output)
            driver.wait_until(lambda: saved_step(output) > before + 10, "progress")

            def find():
                with contextlib.suppress(psutil.Error):
                    return [each for each in cluster.head.processes() if "".join(each.cmdline()[:1]).startswith(title)]

            return servers.wait_for(find, title, pause=0.005)[-1]

        with Driver(*arguments, **cluster.env, **SLOW) as driver:
            for restarts, title in enumerate(["ray::RayTrainWorker", "ray::Read"], 1):
                (frozen := victim(title)).suspend()
                driver.wait_until(lambda n=restarts: driver.log.count("Restart 1 of 3") == n, "the restart")
                assert f"(process {frozen.pid} on " in driver.log
                servers.wait_for(lambda frozen=frozen: not nodes.is_alive(frozen), "its end", 30)
            victim("ray::RayTrainWorker").terminate()
            driver.finish()
            assert "got SIGTERM" in driver.log and "Saved a checkpoint" in driver.log
    assert_same_curve(output / "stages/pre/1", expected)
    assert summary_of(output)["stages"]["pre"]["restarts"] == 2


def drain(cluster, node):
    """Give a node the notice that a spot instance gets."""
    code = (
        "import ray, sys; ray.init(sys.argv[1]); "
        "print(next(n['NodeID'] for n in ray.nodes() if n['Alive'] and n['NodeManagerAddress'] == sys.argv[2]))"
    )
    identifier = cluster.head.run([nodes.RAY[0], "-c", code, cluster.address, node.ip]).stdout.split()[-1]
    notice = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot", "--deadline-remaining-seconds=120"]
    result = cluster.head.run(
        [*nodes.RAY, "drain-node", "--address", cluster.address, "--node-id", identifier, *notice]
    )
    assert result.returncode == 0, result.stderr
