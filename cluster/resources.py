"""How many workers a cluster has room for, and what to say when that is too few."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from vitrail.cluster.errors import RunError, UserError, counted
from vitrail.cluster.ray import autoscaler

log = logging.getLogger(__name__)

POLL_SECONDS = 1
REMINDER_SECONDS = 30
_ACCELERATOR = "accelerator_type:"  # Ray gives a node one unit of this resource, named after its GPUs


@dataclass(frozen=True)
class Request:
    """What a stage asks for. With neither bound it gets every GPU, or else one worker."""

    min_workers: int | None
    max_workers: int | None
    cpus: float = 1
    device: str = "auto"  # auto | cpu | gpu
    accelerator: str | None = None
    decode_nodes: Mapping[str, str] | None = None  # a Ray label selector
    wait_minutes: float = 10
    key: str = "workers"  # the job key to name in messages

    @property
    def fewest(self) -> int:
        return self.min_workers or 1


@dataclass(frozen=True)
class Grant:
    workers: int
    gpu: bool
    resources: dict[str, float]  # one worker's bundle
    room: int  # how many such groups fit side by side


@dataclass(frozen=True)
class Node:
    resources: Mapping[str, float]  # totals, whether in use or not
    labels: Mapping[str, str] = field(default_factory=dict)

    def holds(self, bundle: Mapping[str, float]) -> int:
        # Ray counts in ten-thousandths, so 0.3 CPUs hold three workers of 0.1.
        return min(round(self.resources.get(name, 0) * 1e4) // max(1, round(n * 1e4)) for name, n in bundle.items())

    def matches(self, selector: Mapping[str, str]) -> bool:
        """A selector's values are `x`, `!x`, `in(x,y)` or `!in(x,y)`."""
        for label, rule in selector.items():
            wanted = rule.removeprefix("!")
            values = wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted]
            if (self.labels.get(label) in [value.strip() for value in values]) == rule.startswith("!"):
                return False
        return True


def worker_bundle(request: Request, nodes: Sequence[Node], *, expect_gpus: bool = False) -> dict[str, float]:
    """What one worker holds. With `expect_gpus`, `auto` means a GPU even while none is up."""
    bundle = {"CPU": max(float(request.cpus), 0.01)}  # Ray refuses an empty bundle
    seen = any(node.resources.get("GPU") for node in nodes)
    if request.device == "gpu" or (request.device == "auto" and (seen or expect_gpus or request.accelerator)):
        bundle["GPU"] = 1
        if request.accelerator:
            bundle[_ACCELERATOR + request.accelerator] = 0.001
    return bundle


def fit(request: Request, bundle: Mapping[str, float], nodes: Sequence[Node]) -> Grant:
    """As many workers as the nodes hold, up to the most that were asked for. That may be too few, or none."""
    gpu = "GPU" in bundle
    places = sum(node.holds(bundle) for node in nodes)
    only_one = not gpu and request.min_workers is None
    workers = min(places, request.max_workers or (1 if only_one else places))
    if not gpu:  # a CPU worker's decoding needs a core too
        places = sum(node.holds({"CPU": max(bundle["CPU"], 2)}) for node in nodes)
    return Grant(workers, gpu, dict(bundle), room=max(1, places // max(1, workers)))


def shortfall(request: Request, bundle: Mapping[str, float], nodes: Sequence[Node]) -> str | None:
    """One line on why the nodes cannot meet a request and what to change, or None if they can."""
    places = sum(node.holds(bundle) for node in nodes)
    if places < request.fewest:
        needs = f"{counted(request.fewest, 'worker')} x ({_describe(bundle)})"
        kinds = Counter(f"({_describe(node.resources)})" for node in nodes)
        has = " + ".join(f"{counted(n, 'node')} x {kind}" for kind, n in kinds.most_common()) or "no live node"
        advice = _advice(request, bundle, nodes, places)
        return f"{request.key}: needs {needs}, but the cluster has {has}, which is room for {places}. {advice}"
    if request.decode_nodes and not any(node.matches(request.decode_nodes) for node in nodes):
        wanted = ",".join(f"{label}={rule}" for label, rule in request.decode_nodes.items())
        return (
            f"resources.decode_nodes: no node has the labels {wanted}. "
            "Start some with `ray start --labels`, or remove the key to decode beside the workers."
        )
    return None


def _advice(request: Request, bundle: Mapping[str, float], nodes: Sequence[Node], places: int) -> str:
    if "GPU" in bundle and not any(node.resources.get("GPU") for node in nodes):
        return "Add nodes with GPUs, or set resources.device=cpu."
    ways = [f"set {request.key}={places}"] if places else []
    easier = {
        "lower resources.cpus_per_worker": {**bundle, "CPU": min(bundle["CPU"], 1)},
        "change resources.accelerator": {name: n for name, n in bundle.items() if not name.startswith(_ACCELERATOR)},
    }
    for way, eased in easier.items():
        if sum(node.holds(eased) for node in nodes) > places:
            ways.append(way)
    return f"To run it, {', or '.join([*ways, 'add nodes'])}."


def _describe(resources: Mapping[str, float]) -> str:
    kinds = "".join(f"{name.removeprefix(_ACCELERATOR)} " for name in resources if name.startswith(_ACCELERATOR))
    gpus = [counted(resources["GPU"], f"{kinds}GPU")] if resources.get("GPU") else []
    return ", ".join([*gpus, counted(resources.get("CPU", 0), "CPU")])


def draining_nodes() -> set[str]:
    """The ids of nodes that have been given notice, such as spot instances about to be taken back."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def _usable_nodes() -> list[Node]:
    import ray

    leaving = draining_nodes()
    staying = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving)
    return [Node(node["Resources"], node["Labels"]) for node in staying]


def capacity(request: Request) -> int:
    """The workers that would fit now. If that is short of the most asked for, an autoscaler is told of the rest."""
    nodes = _usable_nodes()
    fits = fit(request, worker_bundle(request, nodes), nodes)
    if fits.workers < (request.max_workers or 0) and autoscaler.is_running():
        autoscaler.wish_for(fits.resources, (request.max_workers or 0) - fits.workers)
    return fits.workers


def grant(request: Request, *, recovering: bool = False, cancelled: Callable[[], bool] = lambda: False) -> Grant:
    """The workers to start. Too few is an error at once, unless an autoscaler or a returning node may add some."""
    autoscaler.withdraw_wishes()
    scales = autoscaler.is_running()
    nodes = _usable_nodes()
    # A cluster that scales from zero shows no GPU until one is asked for.
    bundle = worker_bundle(request, nodes, expect_gpus=scales)
    if problem := shortfall(request, bundle, nodes):
        if not (scales or recovering):
            raise UserError(problem)
        nodes = _wait(request, bundle, scales, recovering, cancelled)
    return fit(request, bundle, nodes)


def _wait(
    request: Request, bundle: dict[str, float], scales: bool, recovering: bool, cancelled: Callable[[], bool]
) -> list[Node]:
    limit = request.wait_minutes * 60
    started, reminded = time.monotonic(), -float(REMINDER_SECONDS)
    asking = autoscaler.demand(bundle, request.fewest, request.decode_nodes) if scales else nullcontext(lambda: False)
    with asking as is_refused:
        while problem := shortfall(request, bundle, nodes := _usable_nodes()):
            waited = time.monotonic() - started
            if cancelled():
                raise RunError("Stopped while waiting for nodes.")
            if is_refused() and not recovering:
                raise UserError(f"{problem} The autoscaler's node types and limits do not allow that many.")
            if waited >= limit:
                failure = RunError if recovering else UserError
                raise failure(f"{problem} Gave up after {request.wait_minutes:g} min (resources.wait_minutes).")
            if waited - reminded >= REMINDER_SECONDS:
                reminded = waited
                source = "the autoscaler" if scales else "nodes to come back"
                log.info("Waiting for %s (%.0f of %.0f s). %s", source, waited, limit, problem.partition(". ")[0])
            time.sleep(POLL_SECONDS)
    return nodes
