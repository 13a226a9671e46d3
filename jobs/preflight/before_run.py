"""The checks that take no time, which `run` makes before its first worker starts."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing

from vitrail.cluster import resources
from vitrail.cluster.ray import agents
from vitrail.cluster.resources import Request
from vitrail.errors import UserError
from vitrail.jobs.preflight import facts, software
from vitrail.jobs.preflight.asking import ask
from vitrail.jobs.preflight.checks import listed

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 20


def check_nodes(requests: Sequence[Request]) -> None:
    """Check the nodes that are up now. This node's facts are taken here, so an embedded Ray starts no process."""
    machines = [machine for machine in agents.machines() if not machine.node.draining]
    if not machines:
        return
    agents.send_whole(facts)
    with ExitStack() as stack:
        others = {
            machine.name: stack.enter_context(closing(agents.RayAgent(machine)))
            for machine in machines
            if not machine.is_here
        }
        node_facts, errors = ask(others, facts.facts, seconds=ANSWER_SECONDS)
    if errors:
        logger.warning("%s could not be checked: %s Try `vitrail doctor`.", listed(errors), next(iter(errors.values())))
    judge([machine for machine in machines if machine.name not in errors], facts.facts(), node_facts, requests)


def judge(
    machines: Sequence[agents.Machine], own: facts.Facts, others: Mapping[str, facts.Facts], requests: Sequence[Request]
) -> None:
    """Refuse a job that no GPU could run, or that may get a card that torch cannot drive. Warn of the rest."""
    node_facts = {machine.name: others.get(machine.name, own) for machine in machines}
    bundles = [resources.worker_bundle(request, [machine.node for machine in machines]) for request in requests]
    gpus = [
        machine for machine in machines if any("GPU" in bundle and machine.node.holds(bundle) for bundle in bundles)
    ]
    checks = [software.versions(own, others), software.shared_memory(machines, node_facts, {})]
    if gpus:
        checks.append(software.driver(gpus, node_facts))
        if all(software.driver_of(machine, node_facts[machine.name])[0] == "failed" for machine in gpus):
            raise UserError(checks[-1].detail)
        for machine in gpus:
            if refusal := software.unusable_card(machine, node_facts[machine.name]):
                raise UserError(f"{machine.name}: {refusal}")
    for check in checks:
        if check.status == "failed" or (check.status == "warning" and check.name != "versions"):
            logger.warning("%s: %s", check.name, check.detail)
