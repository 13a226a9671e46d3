"""A process on a chosen node, which calls the functions that it is sent."""

import pickle
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import autoscaler
from vitrail.errors import RunError

T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    """A live node, with its address and a name for people that no other node has."""

    name: str
    address: str
    node: Node
    is_here: bool = False  # the driver runs on it


def machines() -> list[Machine]:
    """Return the live nodes of the Ray that this process has joined, its own first. With no Ray there are none."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return []
    import ray

    nodes, here = {node.id: node for node in autoscaler.nodes()}, ray.get_runtime_context().get_node_id()
    rows = [row for row in ray.nodes() if row["NodeID"] in nodes]
    labels = [f"{row['NodeManagerHostname']} ({row['NodeManagerAddress']})" for row in rows]
    counts, live = Counter(labels), []
    for row, label in zip(rows, labels, strict=True):
        name = label if counts[label] == 1 else f"{label} {row['NodeID'][:8]}"
        live.append(Machine(name, row["NodeManagerAddress"], nodes[row["NodeID"]], row["NodeID"] == here))
    return sorted(live, key=lambda machine: (not machine.is_here, machine.name))


def send_whole(module: ModuleType) -> None:
    """Make Ray send a module's functions as code from now on, so they run on a node with another Vitrail or none."""
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(module)


def _caller() -> Any:
    import ray

    class Caller:  # nested, so that it needs no import of Vitrail
        def call(self, order: bytes) -> Any:
            function, arguments = pickle.loads(order)
            return function(*arguments)

    return ray.remote(Caller)


class RayAgent:
    """A Ray actor that calls functions on one machine.

    It holds no CPU, so it starts beside a running job. Its process starts at the first call.
    """

    def __init__(self, machine: Machine, gpu: bool = False) -> None:
        self.machine, self._gpu = machine, gpu
        self._actor: Any = None

    def call(self, function: Callable[..., T], *arguments: Any) -> Callable[[float], T]:
        """Start a call, and return a function that waits so many seconds for its result and raises what it raised."""
        import ray
        from ray import cloudpickle

        if self._actor is None:
            place = {"ray.io/node-id": self.machine.node.id}
            self._actor = _caller().options(num_cpus=0, num_gpus=int(self._gpu), label_selector=place).remote()
        reference = self._actor.call.remote(cloudpickle.dumps((function, arguments)))

        def result(seconds: float) -> Any:
            try:
                return ray.get(reference, timeout=max(seconds, 0.1))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                self.close()
                if isinstance(error, ray.exceptions.GetTimeoutError):
                    raise RunError("no answer came in time") from None
                raise RunError(f"its process died ({type(error).__name__}); Ray's logs on it say why") from None

        return result

    def close(self) -> None:
        """End the process. A later call starts another."""
        import ray

        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None
