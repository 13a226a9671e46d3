"""Ray Train, cut down to what a worker group needs. Each process that it need not start saves seconds."""

import gc
import os
import pkgutil
import uuid
from contextlib import suppress
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.train import ControllerError
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy.fixed import FixedScalingPolicy
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig  # `ray.train` is typed as version 1
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

from vitrail.cluster.ray import termination
from vitrail.cluster.resources import SHORT_SPIN, Grant
from vitrail.errors import NotPlaced, WorkersLost

_SETTINGS = {
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # to find room; then the supervisor looks at the cluster again
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the supervisor watches for drain notices
}


class TrainRun:
    """A Ray Train run that has been started."""

    error = None  # `fit` looks for one in what it returns

    def __init__(self, controller: Any) -> None:
        self._controller, self._running = controller, controller.run.remote()

    def has_ended(self, seconds: float = 0) -> bool:
        """Return whether the run has ended, after waiting up to `seconds` for that."""
        return bool(ray.wait([self._running], timeout=seconds)[0])

    def failure(self) -> Exception:
        """Return the error that says why the run has ended."""
        try:
            error = ray.get(self._controller.get_result.remote(), timeout=10).error
        except RayError:
            return WorkersLost("Ray Train's controller died")
        # By name, since the class of the error that means "no room" is private.
        if isinstance(error, ControllerError) and "Timeout" in type(error.controller_failure).__name__:
            return NotPlaced()
        failures = getattr(error, "worker_failures", None)
        return WorkersLost(f"worker {min(failures)} or its node died" if failures else str(error).strip()[:500])

    def kill(self, seconds: float) -> None:
        """Kill the controller, wait up to `seconds` for it, and remove its placement groups.

        Ray Train has no way to stop. Its workers follow its controller, but the room that they held stays taken.
        """
        from ray._private.state import state
        from ray.core.generated.gcs_pb2 import PlacementGroupTableData  # type: ignore[attr-defined]

        ray.kill(self._controller)
        self.has_ended(seconds)
        # Only the head's own table says who made a placement group.
        for room in map(
            PlacementGroupTableData.FromString, state._connect_and_get_accessor().get_placement_group_table()
        ):
            if room.creator_actor_id == self._controller._actor_id.binary() and room.state != room.REMOVED:
                with suppress(RayError):
                    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(room.placement_group_id)))


def start(grant: Grant, main: str, mailbox: Any, scratch: str) -> TrainRun:
    """Start workers that serve `mailbox`, until it is closed or one of them fails."""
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
    run: Any = RunConfig(name=uuid.uuid4().hex, storage_path=scratch, failure_config=no_retries)
    config = {"main": main, "mailbox": mailbox, "gpu": grant.gpu}
    trainer = _Trainer(
        _serve, train_loop_config=config, backend_config=_Config(), scaling_config=scaling, run_config=run
    )
    return cast(TrainRun, trainer.fit())


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(termination.defer)  # the training function runs in another thread, which cannot


class _Config(BackendConfig):
    """Workers start torch's process groups themselves, so neither driver nor controller has to import torch."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _AsGranted(FixedScalingPolicy):
    """The supervisor has asked the autoscaler for the nodes, so Ray Train's process for doing so need not start."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _Inline:
    """Holds a value in the place of Ray's wrapper, which would put it in the object store.

    A driver that owns anything in the object store is ended when its raylet is.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self) -> Any:
        return self._value


class _Trainer(DataParallelTrainer):
    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """Start the controller and return at once. Ray's own takes no other scaling policy, and waits without limit."""
        arguments["train_fn_ref"] = _Inline(arguments["train_fn_ref"].get())
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0", **get_env_vars_to_propagate()}
        controller: Any = ray.remote(num_cpus=0, label_selector=here, runtime_env={"env_vars": variables})(
            TrainController
        )
        return TrainRun(controller.remote(**arguments | {"scaling_policy": _AsGranted(cast(Any, self.scaling_config))}))

    def _create_default_callbacks(self) -> list[Any]:
        """Return Ray's callbacks without two that each start a process.

        Workers build their own Datasets, and the group removes its own placement group.
        """
        unwanted = "DatasetsCallback", "PlacementGroupCleanerCallback"
        return [callback for callback in super()._create_default_callbacks() if type(callback).__name__ not in unwanted]


def _serve(config: dict[str, Any]) -> None:
    for name, value in SHORT_SPIN.items():
        os.environ.setdefault(name, value)  # OpenMP reads it as torch is imported
    # torch's many objects live for ever. Left to look at them, the collector adds seconds to each worker's start.
    gc.disable()
    main = pkgutil.resolve_name(config["main"])
    gc.freeze()
    gc.enable()
    main(config["mailbox"], config["gpu"])
