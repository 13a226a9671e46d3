"""How many workers a cluster has room for, and what to say when that is too few."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import autoscaler
from vitrail.errors import RunError, UserError, counted

log = logging.getLogger(__name__)

POLL_SECONDS = 1
REMINDER_SECONDS = 30
RELEASE_SECONDS = 5  # for the head to hear that room has been freed, which it asks the nodes once a second
# For workers, unless it is set. By default torch's idle threads spin for milliseconds, on the cores that decode.
SHORT_SPIN = {"GOMP_SPINCOUNT": "2000"}
_ACCELERATOR = "accelerator_type:"  # Ray gives a node one unit of this resource, named after its GPUs


@dataclass(frozen=True)
class Request:
    """The workers that a stage asks for. With neither bound it gets every free GPU, or else one worker."""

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
        """The smallest number of workers that the stage will start with."""
        return self.min_workers or 1


@dataclass(frozen=True)
class Grant:
    """The workers that a stage gets: how many, and the resources of each."""

    workers: int
    gpu: bool
    resources: dict[str, float]  # one worker's bundle
    room: int  # how many such groups fit side by side


def worker_bundle(request: Request, nodes: Sequence[Node], *, expect_gpus: bool = False) -> dict[str, float]:
    """Return the Ray resources that one worker holds. With `expect_gpus`, `auto` means a GPU even while none is up."""
    bundle = {"CPU": max(float(request.cpus), 0.01)}  # Ray refuses an empty bundle
    has_gpus = any(node.resources.get("GPU") for node in nodes)
    if request.device == "gpu" or (request.device == "auto" and (has_gpus or expect_gpus or request.accelerator)):
        bundle["GPU"] = 1
        if request.accelerator:
            bundle[_ACCELERATOR + request.accelerator] = 0.001
    return bundle


def fit(request: Request, bundle: Mapping[str, float], nodes: Sequence[Node]) -> Grant:
    """Grant as many workers as there is free room for, within the bounds. The fewest may have to wait for room."""
    gpu, nodes = "GPU" in bundle, [node for node in nodes if not node.draining]
    places = sum(node.holds(bundle, now=True) for node in nodes)
    only_one = not gpu and request.min_workers is None
    workers = max(request.fewest, min(places, request.max_workers or (1 if only_one else places)))
    if not gpu:  # a CPU worker's decoding needs a core too
        places = sum(node.holds({"CPU": max(bundle["CPU"], 2)}, now=True) for node in nodes)
    return Grant(workers, gpu, dict(bundle), room=max(1, places // workers))


def shortfall(request: Request, bundle: Mapping[str, float], nodes: Sequence[Node]) -> str | None:
    """Return one line on why the nodes cannot meet a request and what to change, or None if they can."""
    nodes = [node for node in nodes if not node.draining]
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


def capacity(request: Request, nodes: Sequence[Node]) -> int:
    """Return how many workers would fit now. If that is short of the most wanted, ask an autoscaler for the rest."""
    fits = fit(request, worker_bundle(request, nodes), nodes)
    if request.max_workers and any(node.launched for node in nodes):
        autoscaler.wish_for(fits.resources, request.max_workers - fits.workers)
    return fits.workers


def grant(request: Request, survey: Callable[[], Sequence[Node]], *, recovering: bool = False) -> Grant:
    """Return the workers to start. Too few is an error at once, unless an autoscaler or a returning node may add some.

    `survey` returns the nodes as they are now.
    """
    nodes = survey()
    scales = any(node.launched for node in nodes)
    # A cluster that scales from zero shows no GPU until one is asked for.
    bundle = worker_bundle(request, nodes, expect_gpus=scales)
    if scales and autoscaler.withdraw_wishes():
        nodes = _survey_after_release(bundle, survey)
    if not (problem := shortfall(request, bundle, nodes)):
        return fit(request, bundle, nodes)
    if not (scales or recovering):
        raise UserError(problem)
    limit, started, reminded = request.wait_minutes * 60, time.monotonic(), -float(REMINDER_SECONDS)
    asking = autoscaler.demand(bundle, request.fewest, request.decode_nodes) if scales else nullcontext(lambda: False)
    with asking as is_refused:
        while True:
            nodes = survey()
            problem = shortfall(request, bundle, nodes)
            if not problem:
                break
            waited = time.monotonic() - started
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
    return fit(request, bundle, _survey_after_release(bundle, survey) if scales else nodes)


def _survey_after_release(bundle: Mapping[str, float], survey: Callable[[], Sequence[Node]]) -> Sequence[Node]:
    """Return the nodes once this job's requests to the autoscaler, which take room like workers, have left them."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while True:
        nodes = survey()
        if all(node.holds(bundle, now=True) == node.holds(bundle) for node in nodes) or time.monotonic() >= deadline:
            return nodes
        time.sleep(POLL_SECONDS / 4)
