"""A real Ray Train group, with a worker that needs no torch."""

import pickle
import threading

import pytest

from tests.servers import wait_for
from vitrail.cluster import resources
from vitrail.cluster.ray.autoscaler import nodes
from vitrail.cluster.ray.mailbox import NEWS
from vitrail.errors import NotPlaced

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_cluster")]


def echo(mailbox, gpu):
    import ray

    while order := ray.get(mailbox.collect.remote(0))[-1]:
        for news in ("say", *pickle.loads(order)), ("ended", None):
            ray.get(mailbox.post.remote(pickle.dumps(news), NEWS))
    threading.Event().wait()  # as one that hangs in a collective


class Reporter(list):
    def say(self, *words):
        self.append(words)

    def pause_wanted(self):
        return False


def group_of(cpus):
    from vitrail.cluster.ray.group import WorkerGroup

    return WorkerGroup(resources.Grant(1, False, {"CPU": cpus}, 1), f"{__name__}:echo")


def test_busy_cpus_are_not_granted_and_those_of_a_hung_group_are_free_once_it_is_closed(monkeypatch):
    import ray

    monkeypatch.setattr("vitrail.cluster.ray.group.CLOSING_SECONDS", 1)
    total = int(ray.cluster_resources()["CPU"])
    elastic, said = resources.Request(1, total, device="cpu"), Reporter()
    group = group_of(total - 3)
    try:
        for task in ("first", "second"):
            group.perform(task, "config", said)
        assert said == [("first", "config"), ("second", "config")]
        actors = {each["ActorClassName"] for each in ray._private.state.actors().values()}
        assert actors == {"Mailbox", "TrainController", "SynchronizationActor", "RayTrainWorker"}  # each takes seconds
        wait_for(lambda: resources.grant(elastic, nodes).workers == 3, "the busy CPUs to show", 10)

        monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "1")
        crowded = group_of(4)
        with pytest.raises(NotPlaced):
            crowded.perform("task", "config", said)
        crowded.close(wait=False)
    finally:
        group.close(wait=True)
    (node,) = nodes()
    assert resources.grant(elastic, nodes).workers == total
    assert (node.id, node.labels["ray.io/node-id"]) == (ray.get_runtime_context().get_node_id(),) * 2
    assert not node.launched and not node.draining
