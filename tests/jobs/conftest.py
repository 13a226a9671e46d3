import contextlib
import itertools

import pytest


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The demo's shards: train/ has 1,400 digits and test/ has 397."""
    from vitrail.jobs.demo import write_digits

    folder = tmp_path_factory.mktemp("digits")
    write_digits(folder)
    return folder


@pytest.fixture(scope="session")
def cifar(tmp_path_factory, cifar_folders):
    """Real colour images in shards: train/ has 600, and test/ has 101."""
    from vitrail.pipeline.pack.writer import write_shards

    folder = tmp_path_factory.mktemp("cifar-shards")
    for split, count in {"train": 600, "test": 101}.items():
        classes = sorted((cifar_folders / split).iterdir())
        rounds = zip(*(sorted(each.iterdir()) for each in classes), strict=False)
        files = itertools.islice(((label, file) for row in rounds for label, file in enumerate(row)), count)
        samples = [(f"{i:04d}", file.read_bytes(), "jpg", label) for i, (label, file) in enumerate(files)]
        write_shards(samples, str(folder / split), [each.name for each in classes], shard_samples=250)
    return folder


class InProcess:
    """Stands in for the cluster: the real loop does each task here, and `tasks` lists them."""

    def __init__(self):
        self.tasks, self.pause_after, self.pause_in_task = [], None, 1

    def __call__(self, job, *overrides, restart=()):
        from vitrail import jobs

        self.tasks.clear()
        return jobs.run(job, overrides, restart=restart)

    def perform(self, title, request, remaining, on_progress, groups):
        from tests.jobs import local
        from vitrail.jobs.driver.stopping import Stopped
        from vitrail.jobs.task import Paused

        self.tasks.append(remaining())
        pause_after = self.pause_after if len(self.tasks) == self.pause_in_task else None
        try:
            with local.alone() as world:
                local.run(self.tasks[-1], world, pause_after)
        except Paused:
            self.pause_after = None
            raise Stopped("Stopped.") from None


@pytest.fixture
def local_run(monkeypatch):
    """`jobs.run` with the real runner and loop, but no Ray and no MLflow, which take seconds to start."""
    from vitrail.jobs.driver import runner
    from vitrail.jobs.driver.scheduler import Scheduler

    supervisor = InProcess()
    monkeypatch.setattr(runner, "mirrored", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(Scheduler, "start", lambda _: None)
    monkeypatch.setattr(Scheduler, "check", lambda *_: None)
    monkeypatch.setattr(Scheduler, "run", lambda _, work, tick: [each(supervisor, 1) for _, each in work])
    return supervisor
