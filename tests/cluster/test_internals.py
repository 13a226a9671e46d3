"""Where Ray's internals are used, which import-linter cannot see, and that Ray still has each of them."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_USE_INTERNALS = ("cluster/ray/", "pipeline/loading/ray_data/")
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
    for package in ("cluster", "jobs", "model", "pipeline")
    for path in sorted((ROOT / package).rglob("*.py"))
}
# Beside names with an underscore, Ray makes no promise for these packages.
UNPROMISED = ("ray.core", "ray.dashboard", "ray.experimental", "ray.train.v2")


def ray_names(tree):
    """Each dotted name under `ray` that a module imports or reaches by attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (name for name in names if name.partition(".")[0] == "ray")


def internals(tree):
    """In a module that imports Ray, an underscored attribute of anything but `self` counts too."""
    if not (names := list(ray_names(tree))):
        return []
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [name for name in names if "._" in name or name.startswith(UNPROMISED)] + [
        ast.unparse(node)
        for node in attributes
        if node.attr.startswith("_") and not node.attr.endswith("__") and ast.unparse(node.value) != "self"
    ]


@pytest.mark.parametrize(
    "code",
    [
        "from ray._private import state",
        "from ray.train.v2.api import config",
        "import ray; ray._private.worker",
        "import ray; dataset._plan",
    ],
)
def test_a_use_of_internals_is_seen(code):
    assert internals(ast.parse(code))


def test_only_two_packages_use_rays_internals():
    users = [path for path, tree in SOURCES.items() if internals(tree)]
    assert users and [path for path in users if not path.startswith(MAY_USE_INTERNALS)] == []


def test_ray_has_every_name_that_is_imported_from_it():
    """Many are imported inside functions that run only on a real cluster."""
    for tree in SOURCES.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ray":
                exec(ast.unparse(node), {})


EXECUTOR = "ray.data._internal.execution.streaming_executor"


@pytest.mark.parametrize(
    ("owner", "words"),
    [
        (
            "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer",
            [
                "self._initialize_and_run_controller(",
                "scaling_policy=",
                "if result.error:",
                "train_fn_ref=",
                "controller.run.remote()",
                "controller.get_result.remote()",
                "get_env_vars_to_propagate()",
                "self._create_default_callbacks(",
                "DatasetsCallback(",
                "PlacementGroupCleanerCallback(",
            ],
        ),
        (
            "ray.train.v2._internal.execution.scaling_policy.fixed",
            ["self._maybe_send_resource_request("],
        ),
        (
            "ray.train.v2._internal.constants",
            [
                "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S",
                "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S",
                "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER",
            ],
        ),
        ("ray.train.v2.api.exceptions", ["self.controller_failure", "self.worker_failures"]),
        (
            EXECUTOR,
            [
                "self._metadata_fetcher",
                "self._last_debug_log_time",
                "self._update_stats_metrics(",
                "_StatsManager.",
                "= create_cluster_autoscaler(",
            ],
        ),
        ("ray._private.node:Node", ["self.start_api_server("]),
        ("ray._private.services", ["get_dashboard_dependency_error(", "setup_worker_path,"]),
        ("ray._private.services:start_monitor", ['"monitor.py"', "--logs-dir=", "--autoscaling-config="]),
        ("ray.autoscaler.v2.monitor", ['b"AutoscalerMetricsAddress"']),
        ("ray.autoscaler._private.monitor", ['b"AutoscalerMetricsAddress"']),
        ("ray._private.node:Node", ['"default_worker.py"', "ray_constants.SETUP_WORKER_FILENAME"]),
        ("ray._private.worker", ["print_to_stdstream"]),
        ("ray._private.ray_constants", ["ENABLE_RAY_CLUSTER", "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"]),
        ("ray._private.runtime_env.constants", ["RAY_JOB_CONFIG_JSON_ENV_VAR"]),
        ("ray.dashboard.modules.job.job_supervisor", ["RAY_JOB_STOP_WAIT_TIME_S"]),
    ],
)
def test_ray_still_uses_what_is_overridden_replaced_or_set(owner, words):
    """If Ray renamed one of these, nothing would raise: ours would go unused."""
    source = inspect.getsource(pkgutil.resolve_name(owner))
    assert [word for word in words if word not in source] == []


def test_the_autoscalers_report_has_the_fields_that_only_a_changing_cluster_fills():
    from ray.core.generated import autoscaler_pb2 as messages

    from vitrail.cluster.ray import autoscaler

    assert (autoscaler._DEAD, autoscaler._DRAINING) == (messages.NodeStatus.DEAD, messages.NodeStatus.DRAINING)
    assert messages.GetClusterStatusReply().autoscaling_state.infeasible_gang_resource_requests.add().details == ""
