"""Every check in turn, on this machine or on the cluster that it belongs to."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from vitrail.cluster.ray import agents as ray_agents
from vitrail.cluster.ray.agents import Machine
from vitrail.cluster.ray.connect import connect
from vitrail.errors import RunError, UserError, counted
from vitrail.jobs.doctor import access, decoding, demand, gpus, kernels, network, tracking
from vitrail.jobs.doctor.preparation import Prepared, prepare
from vitrail.jobs.preflight import facts, software
from vitrail.jobs.preflight.asking import Agent, ask, failures
from vitrail.jobs.preflight.checks import Check, by_node, cause, combined
from vitrail.jobs.settings.job import Resources, Tracking
from vitrail.jobs.settings.jobfile import Job

Start = Callable[[Machine, bool], Agent]  # on this node, and whether with a GPU

_NO_JOB = "Give a job file, to have this checked."


def examine(job: Job | None, address: str | None) -> Iterator[Check]:
    """Yield the result of each check as it ends, on the Ray at `address` or else on an embedded one."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="vitrail-doctor-"))
        mlflow = stack.enter_context(ThreadPoolExecutor(1)).submit(tracking.check, job.tracking if job else Tracking())
        prepared = prepare(job, scratch) if job else None
        if prepared:
            yield prepared.check
        try:
            requests = [trial.request for trial in prepared.trials] if prepared else []
            cpus = math.ceil(max((request.fewest * request.cpus for request in requests), default=0))
            stack.enter_context(connect(address, log_file=Path(scratch, "ray.log"), min_cpus=cpus))
        except (UserError, RunError) as error:
            yield Check("nodes", "failed", f"{cause(error)} No node was checked.")
            yield from _storage(prepared, {}, {})
        else:
            ray_agents.send_whole(facts)
            yield from on_nodes(prepared, ray_agents.machines(), ray_agents.RayAgent)
        yield mlflow.result()


def on_nodes(prepared: Prepared | None, machines: Sequence[Machine], new_agent: Start) -> Iterator[Check]:
    """Yield the checks that need a process on each node. `new_agent` starts such a process."""
    with ExitStack() as stack:

        def start(machine: Machine, gpu: bool) -> Agent:
            return stack.enter_context(closing(new_agent(machine, gpu)))

        agents = {machine.name: start(machine, False) for machine in machines if not machine.node.draining}
        node_facts, silent = ask(agents, facts.facts)
        yield _nodes(machines, silent)
        trials, wanted = (prepared.trials, prepared.job.resources) if prepared else ([], Resources())
        if trials:
            yield demand.room([trial.request for trial in trials], machines)
        machines = [machine for machine in machines if machine.name in node_facts]
        places = demand.places([trial.request for trial in trials], machines)
        workers = decoders = {name: agents[name] for name in places}
        if selector := wanted.decode_nodes:
            decoders = {machine.name: agents[machine.name] for machine in machines if machine.node.matches(selector)}

        if machines:
            here = [machine.name for machine in machines if machine.is_here]
            driver_facts = node_facts[here[0]] if here else facts.facts()
            yield software.versions(
                driver_facts, {name: other for name, other in node_facts.items() if name not in here}
            )
            yield software.shared_memory(machines, node_facts, demand.store_bytes(places, wanted))
        yield from _storage(prepared, workers, decoders)
        if not machines:
            return

        if wanted.device == "cpu":
            names = "driver", "compiler", "gpu-rate", "gpu-agreement"
            yield from (Check(name, "skipped", "resources.device is cpu, so no GPU is used.") for name in names)
        else:
            yield software.driver(machines, node_facts)
            yield software.compiler(machines, node_facts)
            ranks, cards, errors = gpus.measure(machines, start)
            yield from gpus.judge(machines, cards, errors)
        if wanted.device != "cpu" and any(machine.node.resources.get("GPU") for machine in machines):
            yield network.check(ranks, "cuda")
            tflops = [card.tflops for card in cards.values()]
        else:
            check, tflops = _on_cpus(workers, start)
            yield check
        yield _decode(prepared, machines, decoders, statistics.median(tflops) if tflops else None)


def _on_cpus(workers: Mapping[str, Agent], start: Start) -> tuple[Check, list[float]]:
    """Return the all-reduce's check, and one core's TFLOP/s on each node.

    The matrix product comes first, so that every process has torch loaded in time.
    """
    ranks = dict(workers)
    if len(ranks) == 1:
        ranks |= {f"{name}, a second process": start(only.machine, False) for name, only in workers.items()}
    rates, errors = ask(ranks, kernels.product_rate, lambda _: ["cpu"])
    broken = failures(errors, "torch does not run there: see the versions check.")
    return combined("all-reduce", broken) if broken else network.check(ranks, "cpu"), [r for r, _ in rates.values()]


def _nodes(machines: Sequence[Machine], silent: Mapping[str, str]) -> Check:
    cpus, cards = (sum(machine.node.resources.get(name, 0) for machine in machines) for name in ("CPU", "GPU"))
    findings = failures(silent, "Nothing else was checked there. Restart Ray on it, or take it out.")
    findings += by_node({m.name: ("warning", "it is being drained: not tried.") for m in machines if m.node.draining})
    has = f"{counted(len(machines), 'node')} with {counted(cpus, 'CPU')} and {counted(cards, 'GPU')}."
    return combined("nodes", [*findings, ("ok", has)])


def _storage(prepared: Prepared | None, workers: Mapping[str, Agent], decoders: Mapping[str, Agent]) -> Iterator[Check]:
    if prepared is None:
        yield from (Check(name, "skipped", _NO_JOB) for name in ("data", "output"))
        return
    findings = prepared.data_findings + access.data(prepared.indexes, {**workers, **decoders})
    yield combined("data", findings or [("skipped", "The job's own check failed first.")])
    problem = prepared.output_problem
    yield Check("output", "failed", problem) if problem else access.output(prepared.job.output, workers)


def _decode(
    prepared: Prepared | None,
    machines: Sequence[Machine],
    decoders: Mapping[str, Agent],
    tflops: float | None,
) -> Check:
    sampler, need = None, None
    trial = demand.hungriest(prepared.trials, prepared.job.resources) if prepared else None
    if prepared and trial and trial.task.training:
        sampler = trial.task.training.sampler
        need = demand.need(trial, prepared.job.resources, machines, tflops)
    return decoding.judge(machines, *ask(decoders, decoding.measure, lambda _: [sampler]), need)
