"""The workers, decoding speed and object store that a job would need of the nodes that are up."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vitrail.cluster import resources
from vitrail.cluster.ray.agents import Machine
from vitrail.cluster.resources import Request
from vitrail.errors import counted
from vitrail.jobs.doctor.decoding import Need
from vitrail.jobs.planning import scaling
from vitrail.jobs.preflight.checks import Check, Finding, combined
from vitrail.jobs.settings.job import Resources
from vitrail.jobs.settings.trials import Trial
from vitrail.pipeline.sampling.sampler import STORE_SHARES


def room(requests: Sequence[Request], machines: Sequence[Machine]) -> Check:
    """Check that the nodes have room for the workers of each request."""
    nodes = [machine.node for machine in machines]
    scales = any(node.launched for node in nodes)
    findings: list[Finding] = []
    for request in requests:
        bundle = resources.worker_bundle(request, nodes, expect_gpus=scales)
        if not (problem := resources.shortfall(request, bundle, nodes)):
            kind = "GPU worker" if "GPU" in bundle else "CPU worker"
            findings.append(("ok", f"There is room for {counted(sum(node.holds(bundle) for node in nodes), kind)}."))
        elif scales:
            advice = "The autoscaler may add them. To try such nodes first, keep some up with its least count."
            findings.append(("warning", f"{problem.partition('. ')[0]}. {advice}"))
        else:
            findings.append(("failed", problem))
    return combined("workers", findings)


def places(requests: Sequence[Request], machines: Sequence[Machine]) -> dict[str, int]:
    """Return the most workers that each node may get in any stage. With no job, it is 0 for each node with a CPU."""
    if not requests:
        return {machine.name: 0 for machine in machines if machine.node.resources.get("CPU")}
    most: dict[str, int] = {}
    for request in requests:
        most |= {name: max(n, most.get(name, 0)) for name, n in _workers_on(request, machines).items()}
    return most


def _workers_on(request: Request, machines: Sequence[Machine]) -> dict[str, int]:
    """Return the most workers that each node may get, for the nodes that may get any."""
    bundle = resources.worker_bundle(request, [machine.node for machine in machines])
    most = _most_workers(request, machines)
    return {machine.name: min(count, most) for machine in machines if (count := machine.node.holds(bundle))}


def _most_workers(request: Request, machines: Sequence[Machine]) -> int:
    empty = [replace(machine.node, busy={}) for machine in machines]
    return resources.fit(request, resources.worker_bundle(request, empty), empty).workers


def need(trial: Trial, wanted: Resources, machines: Sequence[Machine], tflops: float | None) -> Need:
    """Return the images a second that each node's workers would take, by the scaling model at the measured `tflops`.

    On CPUs, `tflops` is one core's, and only matrix products count.
    """
    task, seats = trial.task, _workers_on(trial.request, machines)
    workers, hardware = _most_workers(trial.request, machines), scaling.Hardware()
    on_gpus = "GPU" in resources.worker_bundle(trial.request, [machine.node for machine in machines])
    if on_gpus and tflops:  # a slower card's memory is slower by about as much
        memory = hardware.memory_gb_s * tflops / hardware.tflops
        hardware = replace(hardware, tflops=tflops, memory_gb_s=memory)
    per_worker = scaling.estimate(task, workers, wanted, hardware).without("decoding", "storage") / workers
    rates = {name: count * per_worker for name, count in seats.items()}
    if tflops and not on_gpus:
        cores = {machine.name: machine.node.resources.get("CPU", 0) for machine in machines}
        rates = {name: min(r, cores[name] * tflops * 1e12 / task.work.flops) for name, r in rates.items()}
    if wanted.decode_nodes:  # not every place gets a worker
        rates = {name: rate * min(1, workers / sum(seats.values())) for name, rate in rates.items()}
    return Need(trial.title, rates, elsewhere=bool(wanted.decode_nodes))


def hungriest(trials: Sequence[Trial], wanted: Resources) -> Trial | None:
    """Return the trial whose GPUs would each need the most cores to decode, or None if none trains."""

    def cores(trial: Trial) -> float:
        workers = trial.request.fewest
        return scaling.estimate(trial.task, workers, wanted, scaling.Hardware()).decode_cores / workers

    return max((trial for trial in trials if trial.task.training), key=cores, default=None)


def store_bytes(places: Mapping[str, int], wanted: Resources) -> dict[str, int]:
    """Return the bytes of object store that each node needs for its workers to have their whole buffers."""
    return {name: STORE_SHARES * count * wanted.buffer_mb * 2**20 for name, count in places.items()}
