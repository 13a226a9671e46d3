"""Each GPU's rate in bf16, and its agreement with the CPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from vitrail.cluster.ray.agents import Machine
from vitrail.errors import counted
from vitrail.jobs.doctor import kernels
from vitrail.jobs.preflight.asking import Agent, ask, failures
from vitrail.jobs.preflight.checks import Check, Finding, by_node, combined, slower, span

SLOW_SHARE = 0.85  # healthy cards of one kind are within a tenth of each other
MOST_ERROR = 0.03  # bf16's own rounding gives about 0.005


@dataclass(frozen=True)
class Gpu:
    """One card's measured rate, whether a product repeats exactly on it, and its relative error against the CPU."""

    kind: str  # the card's name
    tflops: float
    repeatable: bool
    error: float


def measure(
    machines: Sequence[Machine], start: Callable[[Machine, bool], Agent]
) -> tuple[dict[str, Agent], dict[str, Gpu], dict[str, str]]:
    """Measure all free GPUs at once, as in a job. Return the working ones' agents, their figures, and errors."""
    started = {
        f"{machine.name} free GPU {number}": start(machine, True)
        for machine in machines
        for number in range(machine.node.holds({"GPU": 1}, now=True))
    }
    held, errors = ask(started, kernels.held_gpu)
    ids = {f"{started[name].machine.name} GPU {id}": id for name, id in held.items()}
    agents = dict(zip(ids, (started[name] for name in held), strict=True))

    def ids_on_same_node(name: str) -> list[str]:
        return sorted(id for other, id in ids.items() if agents[other].machine is agents[name].machine)

    kinds, unopened = ask(agents, kernels.open_gpu, lambda name: (ids_on_same_node(name), ids[name]))
    rates, unrated = ask({name: agents[name] for name in kinds}, kernels.product_rate, lambda _: ["cuda"])
    disagreements, untried = ask({name: agents[name] for name in rates}, kernels.disagreement, lambda _: ["cuda"])
    gpus = {name: Gpu(kinds[name], *rates[name], error) for name, error in disagreements.items()}
    return {name: agents[name] for name in gpus}, gpus, errors | unopened | unrated | untried


def judge(machines: Sequence[Machine], gpus: Mapping[str, Gpu], errors: Mapping[str, str]) -> list[Check]:
    """Return the checks of the GPUs' rates and of their agreement with the CPU."""
    common = failures(errors, "See the driver check, and `nvidia-smi` and `dmesg` on that node.")
    busy = {
        machine.name: machine.node.resources.get("GPU", 0) - machine.node.holds({"GPU": 1}, now=True)
        for machine in machines
    }
    common += by_node({name: ("warning", f"{counted(n, 'GPU')} in use, not tried.") for name, n in busy.items() if n})
    if not gpus:
        rest = Check("gpu-agreement", "skipped", "No GPU was tried." if common else "Ray has no GPU.")
        return [combined("gpu-rate", common or [("skipped", rest.detail)]), rest]
    return [combined("gpu-rate", common + _rates(gpus)), combined("gpu-agreement", _agreement(gpus))]


def _rates(gpus: Mapping[str, Gpu]) -> list[Finding]:
    findings: list[Finding] = []
    kinds = sorted({gpu.kind for gpu in gpus.values()})
    for kind in kinds:
        rates = {name: gpu.tflops for name, gpu in gpus.items() if gpu.kind == kind}
        findings.append(("ok", f"{len(rates)} x {kind}: {span(rates.values())} TFLOP/s in bf16."))
        if slow := slower(rates, SLOW_SHARE):
            findings += [("warning", f"{name} is slower: {share:.0%} of the others.") for name, share in slow.items()]
            findings.append(("warning", "Every step waits for it. See `nvidia-smi -q -d PERFORMANCE`, or replace it."))
    if len(kinds) > 1:
        findings.append(("warning", "A job goes at its slowest GPU's pace. Choose a kind with resources.accelerator."))
    return findings


def _agreement(gpus: Mapping[str, Gpu]) -> list[Finding]:
    wrong = {name: "one product gave two results." for name, gpu in gpus.items() if not gpu.repeatable}
    wrong |= {
        name: f"it differs from the CPU by {gpu.error:.1%}, and bf16 explains {MOST_ERROR:.0%} at most."
        for name, gpu in gpus.items()
        if not gpu.error <= MOST_ERROR  # or it is not a number
    }
    if wrong:
        return failures(wrong, "Train nothing on it: take the node out, and run `dcgmi diag -r 3` there.")
    most = max(gpu.error for gpu in gpus.values())
    return [("ok", f"A block's output and gradients in bf16 are within {most:.1%} of the CPU's.")]
