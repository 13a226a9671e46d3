"""What a job would ask of the nodes that are up."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vitrail.cluster import resources
from vitrail.cluster.errors import counted
from vitrail.cluster.ray.agents import Machine
from vitrail.cluster.resources import Request
from vitrail.jobs import scaling
from vitrail.jobs.doctor.checks import Check, Finding, combined
from vitrail.jobs.doctor.decoding import Need
from vitrail.jobs.settings.job import Resources
from vitrail.jobs.settings.trials import Trial


def room(requests: Sequence[Request], machines: Sequence[Machine]) -> Check:
    nodes = [each.node for each in machines]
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


def workers_on(request: Request, machines: Sequence[Machine]) -> dict[str, int]:
    """The most workers that each node may get, for those that may get any."""
    bundle = resources.worker_bundle(request, [each.node for each in machines])
    most = _most_workers(request, machines)
    return {each.name: min(count, most) for each in machines if (count := each.node.holds(bundle))}


def _most_workers(request: Request, machines: Sequence[Machine]) -> int:
    empty = [replace(each.node, busy={}) for each in machines]
    return resources.fit(request, resources.worker_bundle(request, empty), empty).workers


def need(
    trial: Trial, wanted: Resources, machines: Sequence[Machine], gpu_tflops: float | None, core_tflops: float | None
) -> Need:
    """The scaling model's pace with the measured rate. On CPUs, the pace of products alone on a node's cores."""
    task, places = trial.task, workers_on(trial.request, machines)
    workers, hardware = _most_workers(trial.request, machines), scaling.Hardware()
    on_gpus = "GPU" in resources.worker_bundle(trial.request, [each.node for each in machines])
    if on_gpus and gpu_tflops:  # a slower card's memory is slower by about as much
        memory = hardware.memory_gb_s * gpu_tflops / hardware.tflops
        hardware = replace(hardware, tflops=gpu_tflops, memory_gb_s=memory)
    each = scaling.estimate(task, workers, wanted, hardware).without("decoding", "storage") / workers
    rates = {name: count * each for name, count in places.items()}
    if core_tflops and not on_gpus:
        cores = {machine.name: machine.node.resources.get("CPU", 0) for machine in machines}
        rates = {name: min(r, cores[name] * core_tflops * 1e12 / task.work.flops_done) for name, r in rates.items()}
    if wanted.decode_nodes:  # not every place gets a worker
        rates = {name: rate * min(1, workers / sum(places.values())) for name, rate in rates.items()}
    return Need(trial.title, rates, elsewhere=bool(wanted.decode_nodes))


def hungriest(trials: Sequence[Trial], wanted: Resources) -> Trial | None:
    """The trial whose GPUs would each need the most cores to decode."""

    def cores(trial: Trial) -> float:
        workers = trial.request.fewest
        return scaling.estimate(trial.task, workers, wanted, scaling.Hardware()).decode_cores / workers

    return max((trial for trial in trials if trial.task.training), key=cores, default=None)


def buffers(places: Mapping[str, int], wanted: Resources) -> dict[str, int]:
    return {name: count * wanted.buffer_mb * 2**20 for name, count in places.items()}
