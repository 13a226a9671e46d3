"""What counts as a stall, and who is named for it. The heartbeat is real; the driver's clock is made up."""

import dataclasses
import queue
import subprocess
import threading
import time

import pytest

from tests.jobs.samples import digits_job, task_of
from vitrail.cluster.ray import health
from vitrail.jobs.driver.stalls import Stalled, StallWatch
from vitrail.jobs.driver.stragglers import Stragglers
from vitrail.jobs.task import Beat
from vitrail.jobs.worker import heartbeat
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.prefetch import to_device


class Group:
    """Workers that beat once a second, after ten ordinary steps."""

    def __init__(self, workers=3, stall_seconds=300, steps=10, storage=None):
        self.now, self.said, self.workers, self.batches = 0, [], workers, 0

        def warn(message):
            self.said.append((self.now, message))

        self.arrived = []
        self.watch = StallWatch(stall_seconds, workers, self.arrived, warn, lambda: storage, clock=lambda: self.now)
        self.run(steps, stepping=True)
        self.now, self.watch._asked_at = 0, 0

    def run(self, seconds, stepping=False, all=None, **ranks):
        """`all`, or `w1` for worker 1, gives fields of their beats. A worker with None is silent."""
        for _ in range(seconds):
            self.now, self.batches = self.now + 1, self.batches + stepping
            for rank in range(self.workers):
                if (fields := ranks.get(f"w{rank}", all or {})) is not None:
                    self.watch.hear(Beat(rank, **{"batches": self.batches, "host": f"gpu-{rank}", "pid": 70} | fields))
            self.watch.check()


PEERS = {"doing": "peers"}


@pytest.mark.parametrize("stall_seconds", [20, 300, 3000])
@pytest.mark.parametrize(
    ("beats", "storage", "culprit"),
    [
        ({"w1": None}, None, "worker 1 (process 70 on gpu-1) does not answer"),
        ({"w1": None, "w0": {"busy": True}}, None, "worker 1 (process 70 on gpu-1) does not answer"),
        ({"w0": None, "w1": None, "w2": None}, None, "no worker answers"),
        ({"w2": {"doing": "data", "stopped_readers": [99]}}, None, "a reader (process 99 on gpu-2) is stopped"),
        ({"w2": {"doing": "data"}}, None, "the readers of worker 2 (process 70 on gpu-2) deliver no images"),
        ({"w2": {"doing": "data", "busy": True}}, "s3://data/0.tar", "the storage at s3://data/0.tar does not answer"),
        ({"w0": {"doing": "storage"}}, None, "storage is holding up worker 0"),
        ({"w1": {"doing": "own"}}, None, "the others wait for worker 1 (process 70 on gpu-1)"),
        ({}, None, "a collective does not end"),
    ],
)
def test_the_culprit_is_named_within_a_minute_and_replaced_at_stall_seconds(beats, storage, culprit, stall_seconds):
    group = Group(stall_seconds=stall_seconds, storage=storage)
    with pytest.raises(Stalled) as stalled:
        group.run(10_000, all=PEERS, **beats)
    [(named_at, message)] = group.said
    assert culprit in message and culprit in str(stalled.value)
    assert named_at < min(60, stall_seconds) and abs(group.now - stall_seconds) <= 1


def test_a_stall_that_ends_by_itself_costs_no_restart():
    group = Group()
    group.run(200, all=PEERS, w1=None)
    group.run(400, stepping=True)
    assert [message for _, message in group.said][1:] == ["the stall is over."]


def test_a_long_computation_is_no_stall_unless_it_never_ends():
    group = Group(stall_seconds=20)
    group.run(3000, all=PEERS, w1={"busy": True})
    assert not group.said
    with pytest.raises(Stalled, match=r"busy for 360. s without ending a step"):
        group.run(700, all=PEERS, w1={"busy": True})


def test_steps_that_are_always_slow_and_use_no_cpu_are_no_stall():
    group = Group(workers=1, stall_seconds=10, steps=1)
    for _ in range(6):
        group.run(40)
        group.run(1, stepping=True)
    assert all(at < 45 for at, _ in group.said)
    with pytest.raises(Stalled, match=r"the step of worker 0 .* does not end"):
        group.run(200)


def test_a_driver_that_was_suspended_sees_no_stall():
    group = Group(stall_seconds=60)
    group.now += 5000
    group.watch.check()
    group.run(5, stepping=True)
    assert not group.said


def test_a_slow_start_is_not_held_against_workers_once_they_have_arrived():
    group = Group(workers=1, stall_seconds=10, steps=0)
    group.run(40, w0=None)
    group.arrived.append(0)
    group.run(2, w0=None)
    group.run(5, stepping=True)
    assert not group.said


def test_workers_get_longer_to_start():
    group = Group(stall_seconds=10, steps=0)
    with pytest.raises(Stalled, match="worker 2 has not started"):
        group.run(1000, all=PEERS, w2=None)
    assert group.now in (300, 301)


@pytest.mark.parametrize(
    ("slow", "evidence"),
    [
        ({"own_share": 0.7}, "they wait 70% of the time, and it waits 30%."),
        ({"own_share": 0.9, "doing": "data"}, "Its readers do not keep up."),
        ({"gpu_seconds": 0.003}, "its GPU takes 1.5 times as long"),
    ],
)
def test_a_worker_that_is_steadily_slower_is_named_once_with_its_host(slow, evidence):
    said = []
    stragglers = Stragglers(4, said.append)

    def run(seconds, is_slow):
        for second in range(seconds):
            for rank in range(4):
                beat = Beat(rank, second, f"gpu-{rank}", own_share=0.3, gpu_seconds=0.002)
                stragglers.hear(dataclasses.replace(beat, **slow) if rank == 2 and is_slow else beat)

    for is_slow in (True, False, True, False):
        run(15, is_slow)
    assert not said
    run(200, True)
    [message] = said
    assert message.startswith("worker 2 on gpu-2 is steadily slower") and evidence in message


def beats_during(work, until):
    """The first beat that satisfies `until` while this thread is in `work(done)`."""
    done, found = threading.Event(), queue.SimpleQueue()

    def post(beat):
        if until(beat) or time.monotonic() > deadline:
            found.put(beat)
            done.set()

    deadline = time.monotonic() + 30
    beating = heartbeat.Heartbeat(0, 1, "here", post)
    beating.is_on.set()
    work(done)
    beating.is_on.clear()
    return found.get()


def test_the_heartbeat_tells_computing_from_waiting_for_images(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "beat_seconds", lambda _: 0.2)
    training = task_of(digits_job(digits, tmp_path), tmp_path).training

    def compute(done):
        while not done.is_set():
            pass

    def starve(done):
        def batches():
            done.wait()
            yield from read(training.sampler, range(1, 2), range(2))

        list(to_device(batches(), training.sampler.spec, 10, "cpu"))

    beat = beats_during(compute, lambda beat: beat.busy)
    assert (beat.doing, beat.busy, beat.own_share) == ("own", True, 1)
    seen = []
    beats_during(starve, lambda beat: seen.append(beat) or len(seen) == 3)
    assert [(beat.doing, beat.busy) for beat in seen[1:3]] == [("data", False)] * 2


def test_an_embedded_rays_stopped_process_is_named_and_killed_and_only_a_daemons_death_is_a_failure(caplog):
    import psutil

    from tests.nodes import is_alive
    from tests.servers import wait_for

    with (
        subprocess.Popen(["sh", "-c", "sleep 60 & sleep 60 & wait"]) as daemon,
        health.monitored({"raylet": daemon}, 0.5),
    ):
        wait_for(lambda: len(psutil.Process(daemon.pid).children()) == 2, "its children")
        frozen, other = psutil.Process(daemon.pid).children()
        frozen.suspend()
        wait_for(lambda: not is_alive(frozen), "the kill")
        assert f"(sleep, process {frozen.pid}) has been stopped" in caplog.text
        assert is_alive(other) and not health.failure
        daemon.kill()
        wait_for(lambda: not is_alive(other), "its orphan's end")
        assert str(health.failure) == "Ray's raylet died"
    assert not health.failure
