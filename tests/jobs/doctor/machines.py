"""Made-up nodes, and agents on them that need no Ray."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from vitrail.cluster.nodes import Node
from vitrail.cluster.ray.agents import Machine

GIB = 2**30


def machine(name, cpus=2, gpus=0, store=8 * GIB, **node):
    resources = {"CPU": cpus, "GPU": gpus, "object_store_memory": store}
    return Machine(name, "127.0.0.1", Node(resources, id=name, **node), is_here=name == "a")


def facts(packages=(), **changes):
    versions = {"python": "3.11.9", "torch": "2.14.1+cu130", "ray": "2.61.0", "numpy": "2.3.0", "rich": "14.0"}
    versions = {name: version for name, version in (versions | dict(packages)).items() if version}
    usual = {"torch_cuda": "13.0", "driver_cuda": 13000, "driver": "580.65.06", "compiler_lacks": []}
    usual |= {"cards": [], "torch_architectures": []}
    return usual | {"packages": versions, "shared_memory": 64 * GIB} | changes


class Here:
    """It calls functions in this process, but for those that `stand_ins` replaces, by name."""

    def __init__(self, machine, **stand_ins):
        self.machine, self._stand_ins, self.closed = machine, stand_ins, False

    def call(self, function, *arguments):
        return lambda _: self._stand_ins.get(function.__name__, function)(*arguments)

    def close(self):
        self.closed = True


class Spawned:
    """A process of its own, as a collective needs."""

    def __init__(self, machine):
        self.machine, self._pool = machine, ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function, *arguments):
        return self._pool.submit(function, *arguments).result

    def close(self):
        self._pool.shutdown()


def raising(error):
    def stand_in(*_):
        raise error

    return stand_in
