"""An all-reduce over every device: its bandwidth, its transport, and the node that holds it back."""

import re
from collections.abc import Iterable, Mapping, Sequence

from vitrail.errors import counted
from vitrail.jobs.doctor import kernels
from vitrail.jobs.preflight.asking import Agent, ask, failures
from vitrail.jobs.preflight.checks import Check, Finding, combined, slower

SLOW_SHARE = 0.6
PATIENCE = {"cpu": 20, "cuda": 60}  # seconds; NCCL takes long to connect hundreds of GPUs
_REMEDY = (
    "Nodes must reach each other on every TCP port. If they have several interfaces, name the right one in "
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
)

Results = dict[str, tuple[float, str]]  # by rank's name: GB/s, and NCCL's log


def check(ranks: Mapping[str, Agent], kind: str) -> Check:
    """Time an all-reduce over all ranks, then over pairs of nodes, since a whole ring shows no slow culprit."""
    if len(ranks) < 2:
        return Check("all-reduce", "skipped", "There are no two devices to connect.")
    nodes = list(dict.fromkeys(agent.machine.name for agent in ranks.values()))
    whole, errors = _reduce(ranks, [nodes], kind)
    if errors:
        return combined("all-reduce", failures(errors, _REMEDY))
    best: dict[str, float] = {}
    for pairs in pairings(nodes):
        results, errors = _reduce(ranks, pairs, kind)
        if errors:
            return combined("all-reduce", failures(errors, _REMEDY))
        for name, (rate, _) in results.items():
            best[ranks[name].machine.name] = max(rate, best.get(ranks[name].machine.name, 0))
    return judge(whole, len(nodes), best, kind)


def pairings(nodes: Sequence[str]) -> list[list[tuple[str, str]]]:
    """Return rounds of disjoint pairs in which each node meets both neighbours. Of two nodes, neither can be blamed."""
    if len(nodes) < 3:
        return []
    ring = list(zip(nodes, [*nodes[1:], nodes[0]], strict=True))
    return [ring[:-1:2], ring[1::2], ring[-1:]] if len(nodes) % 2 else [ring[::2], ring[1::2]]


def _reduce(ranks: Mapping[str, Agent], groups: Sequence[Sequence[str]], kind: str) -> tuple[Results, dict[str, str]]:
    """Run one all-reduce in each group of nodes, side by side, and return the results and the errors by rank."""
    teams = [[name for name, agent in ranks.items() if agent.machine.name in group] for group in groups]
    team_of = {name: team for team in teams for name in team}
    address = {name: agent.machine.address for name, agent in ranks.items()}
    firsts = {team[0]: ranks[team[0]] for team in teams}
    places, errors = ask(firsts, kernels.meeting_place, lambda name: [address[name] if len(groups[0]) > 1 else None])
    if errors:
        return {}, errors

    def arguments(name: str) -> Sequence[object]:
        team = team_of[name]
        return places[team[0]], address[name], team.index(name), len(team), kind, PATIENCE[kind]

    return ask({name: ranks[name] for name in team_of}, kernels.all_reduce, arguments, PATIENCE[kind] + 10)


def transports(logs: Iterable[str]) -> list[str]:
    """Return the transports that NCCL's logs name.

    They are in lines such as `Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/3/GDRDMA`.
    """
    used = set()
    for log in logs:
        for kind, name, rest in re.findall(r"Channel .* via (\w+)/([^/\n]+)(.*)", log):
            used.add(f"NET/{name.strip()}{'/GDRDMA' if 'GDRDMA' in rest else ''}" if kind == "NET" else kind)
    return sorted(used)


def judge(whole: Results, nodes: int, best: Mapping[str, float], kind: str) -> Check:
    """Report the bandwidth, and warn of slow transports and nodes. `best` is each node's rate in its better pair."""
    used = transports(log for _, log in whole.values())
    over = (
        f"NCCL, by {', '.join(used) or 'a transport that its log does not name'}" if kind == "cuda" else "gloo, by TCP"
    )
    among = f"{counted(len(whole), 'GPU' if kind == 'cuda' else 'process')} on {counted(nodes, 'node')}"
    findings: list[Finding] = [("ok", f"{min(rate for rate, _ in whole.values()):,.2f} GB/s among {among} ({over}).")]
    if "NET/Socket" in used and nodes > 1:
        remedy = "Give the nodes InfiniBand, RoCE or EFA, with its devices and libraries in the container."
        findings.append(("warning", f"Gradients cross nodes over TCP. {remedy}"))
    if "SHM" in used or ("NET/Socket" in used and nodes == 1):
        findings.append(("warning", "A node's GPUs talk through host memory. See `nvidia-smi topo -m` and NCCL_P2P_*."))
    if slow := slower(best, SLOW_SHARE):
        findings += [("warning", f"{name} is slower: {share:.0%} of the others.") for name, share in slow.items()]
        findings.append(("warning", "Check its network cards and its zone, or replace it."))
    return combined("all-reduce", findings)
