"""One Ray Train run, whose workers stay up from task to task because starting them takes so long."""

import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import ControllerError

from vitrail.cluster.resources import Grant
from vitrail.jobs.desk import Desk
from vitrail.jobs.task import Staffing, Task, WorkersLost

PLACEMENT_SECONDS = 15
CLOSING_SECONDS = 20


class NotPlaced(Exception):
    """The cluster had no free room for the workers in time."""


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


class _Config(BackendConfig):
    """Workers start torch's process groups themselves, so neither driver nor controller has to import torch."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Each worker builds its own Ray Dataset, so the two processes that share out `datasets=` need not start."""
        return [each for each in super()._create_default_callbacks() if type(each).__name__ != "DatasetsCallback"]


def _serve(config: dict[str, Any]) -> None:
    from vitrail.jobs.worker import serve

    serve(**config)


class WorkerGroup:
    def __init__(self, grant: Grant, staffing: Staffing) -> None:
        self.grant = grant
        self.nodes: dict[int, str] = {}  # of the workers that have arrived, by rank
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._desk: Any = ray.remote(num_cpus=0, label_selector=here, max_concurrency=10_000)(Desk).remote()
        self._error: BaseException | None = None
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(PLACEMENT_SECONDS))
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # the crew watches for drain notices
        self._thread = threading.Thread(target=self._fit, args=(staffing,), name="ray-train", daemon=True)
        self._thread.start()

    @property
    def is_up(self) -> bool:
        return len(self.nodes) == self.grant.workers

    def perform(self, task: Task) -> Iterator[list[tuple[str, Any]]]:
        """Hand the workers a task, and yield their news, at least twice a second, until it ends or raises."""
        self._desk.assign.remote(pickle.dumps(task))
        while True:
            running = self._thread.is_alive()
            news = ray.get(self._desk.news.remote(0.5 if running else 0))
            self.nodes |= {content["rank"]: content["node"] for kind, content in news if kind == "arrived"}
            yield news
            for kind, content in news:
                if kind in ("ended", "failed"):
                    if error := pickle.loads(content):
                        raise error
                    return
            if not running:
                raise self._lost()

    def pause(self) -> None:
        """Ask for a checkpoint and an end to the task. After that the group is only good for closing."""
        self._desk.pause.remote()

    def close(self, wait: bool = True) -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(self._desk.close.remote())
        if wait:
            self._thread.join(CLOSING_SECONDS)

    def _lost(self) -> Exception:
        cause = getattr(self._error, "controller_failure", None)
        if isinstance(self._error, ControllerError) and "Timeout" in type(cause).__name__:
            return NotPlaced()
        failures = getattr(self._error, "worker_failures", None)
        return WorkersLost(f"worker {min(failures)} or its node died" if failures else str(self._error).strip()[:500])

    def _fit(self, staffing: Staffing) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="vitrail-train-") as scratch:
                _Trainer(
                    _serve,
                    train_loop_config={"desk": self._desk, "staffing": staffing},
                    backend_config=_Config(),
                    scaling_config=ScalingConfig(
                        num_workers=self.grant.workers,
                        use_gpu=self.grant.gpu,
                        resources_per_worker=self.grant.resources,
                        # GPUs talk fastest within a node. CPU workers want each node's cores.
                        placement_strategy="PACK" if self.grant.gpu else "SPREAD",
                    ),
                    # Ray Train would retry bugs too, and resize with no checkpoint, so restarts are left to the crew.
                    run_config=RunConfig(
                        name=uuid.uuid4().hex,
                        storage_path=scratch,
                        failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
                    ),
                ).fit()
        except BaseException as error:
            self._error = error
