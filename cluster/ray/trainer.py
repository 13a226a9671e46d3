"""Ray Train, cut down to what a worker group needs. Each process that it need not start saves seconds."""

import gc
import os
import pkgutil
import tempfile
import uuid
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.scaling_policy.fixed import FixedScalingPolicy
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig  # `ray.train` is typed as version 1
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from vitrail.cluster.ray.mailbox import CONTROLLER, ROOM
from vitrail.cluster.resources import Grant

_SETTINGS = {
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # to find room; then the supervisor looks at the cluster again
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the supervisor watches for drain notices
}


def fit(grant: Grant, main: str, mailbox: Any) -> None:
    """Run workers that serve `mailbox`, until it is closed or one of them fails."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    scaling = ScalingConfig(
        num_workers=grant.workers,
        use_gpu=grant.gpu,
        resources_per_worker=grant.resources,
        placement_strategy="PACK" if grant.gpu else "SPREAD",  # GPUs talk fastest within a node; CPUs want all cores
    )
    # Ray Train would retry bugs too, and resize with no checkpoint, so restarts are left to the supervisor.
    no_retries = FailureConfig(max_failures=0, controller_failure_limit=0)
    with tempfile.TemporaryDirectory(prefix="vitrail-train-") as scratch:
        run: Any = RunConfig(name=uuid.uuid4().hex, storage_path=scratch, failure_config=no_retries)
        config = {"main": main, "mailbox": mailbox, "gpu": grant.gpu}
        _Trainer(
            _serve, train_loop_config=config, backend_config=_Config(), scaling_config=scaling, run_config=run
        ).fit()


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


class _Config(BackendConfig):
    """Workers start torch's process groups themselves, so neither driver nor controller has to import torch."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _AsGranted(FixedScalingPolicy):
    """The supervisor has asked the autoscaler for the nodes, so Ray Train's process for doing so need not start."""

    def __init__(self, scaling_config: Any, mailbox: Any) -> None:
        super().__init__(scaling_config)
        self._mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        self._mailbox.post.remote(ray.get_runtime_context().current_actor, CONTROLLER)  # Ray Train has no way to stop

    def _maybe_send_resource_request(self) -> None:
        pass


class _Trainer(DataParallelTrainer):
    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """Ray Train takes no scaling policy but its own."""
        assert self.train_loop_config is not None
        arguments["scaling_policy"] = _AsGranted(self.scaling_config, self.train_loop_config["mailbox"])
        return super()._initialize_and_run_controller(**arguments)

    def _create_default_callbacks(self) -> list[Any]:
        """Each of these starts a process. Workers build their own Datasets, and the group removes its own room."""
        unwanted = "DatasetsCallback", "PlacementGroupCleanerCallback"
        return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unwanted]


def _serve(config: dict[str, Any]) -> None:
    config["mailbox"].post.remote(ray.util.get_current_placement_group(), ROOM)
    # torch's many objects live for ever. Left to look at them, the collector adds seconds to each worker's start.
    gc.disable()
    main = pkgutil.resolve_name(config["main"])
    gc.freeze()
    gc.enable()
    main(config["mailbox"], config["gpu"])
