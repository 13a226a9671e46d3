import contextlib
import dataclasses
import json
import sys

import pytest

from tests import nodes
from vitrail.cluster import resources
from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import autoscaler, usage
from vitrail.cluster.resources import Request, fit, shortfall, worker_bundle

HEAD = Node({"memory": 1e9})
H100 = Node({"CPU": 96, "GPU": 8, "accelerator_type:H100": 1})
T4 = Node({"CPU": 4, "GPU": 1, "accelerator_type:T4": 1})
CPUS = Node({"CPU": 16}, {"role": "decode"})
HALF_TAKEN = dataclasses.replace(H100, busy={"CPU": 4, "GPU": 4})
MIXED = [HEAD, H100, H100, T4, CPUS]


@pytest.mark.parametrize(
    ("asked", "cluster", "workers", "gpu", "room"),
    [
        (Request(None, None), MIXED, 17, True, 1),
        (Request(None, None), [HEAD, CPUS], 1, False, 8),
        (Request(4, 4), MIXED, 4, True, 4),
        (Request(4, 64, accelerator="H100"), MIXED, 16, True, 1),
        (Request(4, 64, cpus=16), MIXED, 12, True, 1),  # six on each large node, and none on the small one
        (Request(2, 2, device="cpu"), [T4, CPUS], 2, False, 5),
        (Request(1, 8), [HALF_TAKEN], 4, True, 1),
        (Request(None, None), [HALF_TAKEN], 4, True, 1),
        (Request(2, 2), [HALF_TAKEN], 2, True, 2),
        (Request(6, 8), [HALF_TAKEN], 6, True, 1),  # they wait for the other work to end
        (Request(1, 8), [HALF_TAKEN.without({"CPU": 1, "GPU": 1}, 3)], 7, True, 1),
        (Request(1, 9, cpus=0.1), [Node({"CPU": 0.3})], 3, False, 1),
    ],
)
def test_workers_are_fitted_node_by_node(asked, cluster, workers, gpu, room):
    bundle = worker_bundle(asked, cluster)
    granted = fit(asked, bundle, cluster)
    assert (granted.workers, granted.gpu, granted.room) == (workers, gpu, room)
    assert shortfall(asked, bundle, cluster) is None


@pytest.mark.parametrize(
    ("asked", "cluster", "parts"),
    [
        (
            Request(32, 32, key="stages.a.workers"),
            MIXED,
            ["32 workers x (1 GPU, 1 CPU)", "2 nodes x (8 H100 GPUs, 96 CPUs)", "set stages.a.workers=17"],
        ),
        (Request(16, 16, cpus=16), MIXED, ["room for 12", "lower resources.cpus_per_worker"]),
        (Request(1, 1, accelerator="A100"), MIXED, ["1 A100 GPU", "1 T4 GPU", "change resources.accelerator"]),
        (Request(None, None, device="gpu"), [CPUS], ["room for 0", "resources.device=cpu"]),
        (Request(1, 1, decode_nodes={"role": "cpu"}), MIXED, ["resources.decode_nodes", "role=cpu"]),
        (Request(1, 1), [], ["no live node"]),
    ],
)
def test_a_refusal_is_one_line_with_the_arithmetic_and_the_key(asked, cluster, parts):
    message = shortfall(asked, worker_bundle(asked, cluster), cluster)
    assert [part for part in parts if part not in message] == [] and "\n" not in message


def test_a_cluster_that_scales_from_zero_does_not_train_on_its_cpus_by_accident():
    asked = Request(None, None)
    assert "GPU" in worker_bundle(asked, [CPUS], expect_gpus=True)
    assert "GPU" not in worker_bundle(dataclasses.replace(asked, device="cpu"), [CPUS], expect_gpus=True)


@pytest.mark.parametrize("through", ["demand", "wishes"])
def test_the_jobs_own_requests_to_the_autoscaler_do_not_count_as_busy(monkeypatch, through):
    head, idle = dataclasses.replace(HEAD, launched=True), dataclasses.replace(H100, launched=True)
    holding_ours = dataclasses.replace(idle, busy={"CPU": 1, "GPU": 1})
    surveys = [[head]] if through == "demand" else []
    surveys += [[head, holding_ours]] * 2  # the head hears a moment late that the request has left
    monkeypatch.setattr(resources, "POLL_SECONDS", 0)
    monkeypatch.setattr(autoscaler, "demand", lambda *_: contextlib.nullcontext(lambda: False))
    monkeypatch.setattr(autoscaler, "withdraw_wishes", lambda: through == "wishes")
    assert resources.grant(Request(None, None), lambda: surveys.pop(0) if surveys else [head, idle]).workers == 8


@pytest.mark.parametrize(
    ("rule", "labelled", "unlabelled"),
    [("decode", True, False), ("!decode", False, True), ("in(a,decode)", True, False), ("!in(a,b)", True, True)],
)
def test_label_selectors(rule, labelled, unlabelled):
    assert (CPUS.matches({"role": rule}), HEAD.matches({"role": rule})) == (labelled, unlabelled)


def test_nodes_are_named_apart():
    hosts = {"aaaaaaaa": ("gpu-1", "::1"), "bbbbbbbb": ("box", "::2"), "cccccccc": ("box", "::3")}
    hosts["dddddddd"] = hosts["cccccccc"]
    entries = {node: {"NodeManagerHostname": name, "NodeManagerAddress": ip} for node, (name, ip) in hosts.items()}
    assert list(usage.node_names(entries).values()) == ["gpu-1", "box-__2", "box-__3-cccccc", "box-__3-dddddd"]


def test_gpu_use_has_mlflows_names_and_units():
    gpus = [
        {"index": 0, "utilizationGpu": 97, "memoryUsed": 1024, "memoryTotal": 4096},
        {"index": 1, "utilizationGpu": None, "memoryUsed": 0, "memoryTotal": 0},
    ]
    assert usage.as_metrics(12.5, 8 * 10**9, 6 * 10**9, gpus) == {
        "cpu_utilization_percentage": 12.5,
        "system_memory_usage_megabytes": 2000,
        "system_memory_usage_percentage": 25,
        "gpu_0_utilization_percentage": 97,
        "gpu_0_memory_usage_megabytes": 1073.7,
        "gpu_0_memory_usage_percentage": 25,
    }


DRIVER = """
import logging, sys, time
from pathlib import Path
from vitrail.cluster.ray.connect import connect
from vitrail.errors import UserError
from vitrail.cluster.ray.autoscaler import nodes
from vitrail.cluster.resources import Request, capacity, grant

logging.basicConfig(level="INFO")
with connect(sys.argv[1], log_file=Path(sys.argv[2])):
    import ray
    for request in Request(9, 9), Request(1, 1, wait_minutes=0):
        try:
            grant(request, nodes)
        except UserError as error:
            print(error)
    elastic = Request(1, 2, wait_minutes=2)
    print(grant(elastic, nodes).workers)
    worker = ray.remote(num_gpus=1)(type("Worker", (), {"node": lambda _: ray.get_runtime_context().get_node_id()}))
    held = worker.remote()
    node = ray.get(held.node.remote())
    beside_ours = lambda: [each.without({"CPU": 1, "GPU": 1}, each.id == node) for each in nodes()]
    while capacity(elastic, beside_ours()) < 2:
        time.sleep(0.5)
    print(grant(elastic, beside_ours).workers)
    ray._private.worker.global_worker.gcs_client.drain_node(node, 2, "", int(time.time() + 600) * 1000)  # preemption
    while [each.id for each in nodes() if each.draining] != [node]:
        time.sleep(0.5)
    print(grant(elastic, beside_ours).workers)
"""


@pytest.mark.ray
@pytest.mark.chaos
def test_rays_autoscaler_is_asked_for_gpus_and_the_wait_is_shown_and_bounded(tmp_path):
    """Ray's real autoscaler, with its provider for tests, which starts nodes on this machine."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    with nodes.cluster(start=False) as cluster:
        provider = {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{cluster.port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
        }
        switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"]
        config = {
            "cluster_name": "test",
            "max_workers": 2,
            "provider": provider | dict.fromkeys(switches, True),
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
                "gpu": {
                    "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 2**28},
                    "node_config": {},
                    "max_workers": 2,
                },
            },
            "file_mounts": {},
            "idle_timeout_minutes": 5,
            **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
            **{key: [] for key in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        env = dict.fromkeys(["RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"], "1")
        env |= dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
        head = cluster.add_node(options=[f"--autoscaling-config={tmp_path / 'config.json'}"], env=env)
        done = head.run([sys.executable, "-u", "-c", DRIVER, cluster.address, tmp_path / "ray.log"], timeout=120)
    assert done.returncode == 0, done.stderr
    too_many, impatient, *granted = done.stdout.splitlines()
    assert "needs 9 workers" in too_many and "autoscaler's node types and limits" in too_many
    assert "resources.wait_minutes" in impatient
    assert granted == ["1", "2", "1"]
    assert "Waiting for the autoscaler" in done.stderr
