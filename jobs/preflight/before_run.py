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
    """Of the nodes that are up now. This node's facts are taken here, so an embedded Ray starts no process."""
    if not (machines := [each for each in agents.machines() if not each.node.draining]):
        return
    agents.send_whole(facts)
    with ExitStack() as stack:
        others = {
            each.name: stack.enter_context(closing(agents.RayAgent(each))) for each in machines if not each.is_here
        }
        found, errors = ask(others, facts.facts, seconds=ANSWER_SECONDS)
    if errors:
        logger.warning("%s could not be checked: %s Try `vitrail doctor`.", listed(errors), next(iter(errors.values())))
    judge([each for each in machines if each.name not in errors], facts.facts(), found, requests)


def judge(
    machines: Sequence[agents.Machine], own: facts.Facts, others: Mapping[str, facts.Facts], requests: Sequence[Request]
) -> None:
    """Refuse a job that no GPU could run, or that may get a card that torch cannot drive. Warn of the rest."""
    found = {each.name: others.get(each.name, own) for each in machines}
    bundles = [resources.worker_bundle(request, [each.node for each in machines]) for request in requests]
    gpus = [each for each in machines if any("GPU" in bundle and each.node.holds(bundle) for bundle in bundles)]
    checks = [software.versions(own, others), software.shared_memory(machines, found, {})]
    if gpus:
        checks.append(software.driver(gpus, found))
        if all(software.driver_of(each, found[each.name])[0] == "failed" for each in gpus):
            raise UserError(checks[-1].detail)
        for each in gpus:
            if refusal := software.unusable_card(each, found[each.name]):
                raise UserError(f"{each.name}: {refusal}")
    for check in checks:
        if check.status == "failed" or (check.status == "warning" and check.name != "versions"):
            logger.warning("%s: %s", check.name, check.detail)
