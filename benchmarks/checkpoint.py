"""What a checkpoint costs: python -m benchmarks.checkpoint [--quick]

The peers are the parts of `torch.distributed.checkpoint`: `DefaultStager` copies, and `DefaultSavePlanner` plans.
"""

import argparse
import dataclasses
import itertools
import pickle
import shutil
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.compare import Row, alternate, publish
from tests.jobs.local import alone
from vitrail.model.families import describe
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training import checkpoint_layout, checkpoint_store
from vitrail.model.training.checkpoint import Saver, Snapshot
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner
from vitrail.model.weights import checksum

WORKERS = 256


def state_of(architecture, world, parallel="ddp"):
    replica = load_replica(architecture, initial_tensors(architecture, 0), Execution(parallel=parallel), world)
    return Learner(replica, Optimization(steps=1), ClassificationLoss(), batch_size=1).state()


def seconds(action, clock=time.perf_counter):
    started = clock()
    action()
    return clock() - started


def held_up(architecture, folder):
    """Copies are compared in the training thread's CPU time, which a busy machine disturbs least."""
    with alone() as world:
        state, saver, steps = state_of(architecture, world), Saver(f"{folder}/ours", 1, world), itertools.count(1)
        stager = DefaultStager(StagingOptions(False, False, False, False))

        def ours(clock=time.thread_time):
            held = seconds(lambda: saver.save(next(steps), state, {}), clock)
            saver.wait()
            return held

        def unchecked():
            with mock.patch.object(checksum, "crc32", lambda *_: ""):
                return ours()

        def synchronous():
            shutil.rmtree(f"{folder}/theirs", ignore_errors=True)
            return seconds(lambda: dcp.save(state, checkpoint_id=f"{folder}/theirs"))

        def staged():
            return seconds(lambda: stager.stage(state), time.thread_time)

        print(f"The first save, which allocates: {ours(time.perf_counter):.2f} s")
        data = [each.flatten().numpy().data for each in state.values()]
        print(f"CRC-32 of it all: {seconds(lambda: list(map(checksum.crc32, data)), time.thread_time):.2f} CPU s")
        cpu = alternate({"ours": ours, "unchecked": unchecked, "staged": staged}, rounds=9)
        wall = alternate({"ours": lambda: ours(time.perf_counter), "synchronous": synchronous}, rounds=3)
        saver.close()
    work = f"Training held up by a checkpoint of {architecture.name} with AdamW, to a local disk"
    return [
        Row(work, "the same with no checksums", cpu["ours"], cpu["unchecked"], "CPU s", 1.1, higher_is_better=False),
        Row(work, "torch's stager", cpu["ours"], cpu["staged"], "CPU s", None, higher_is_better=False),
        Row(work, "a synchronous `dcp.save`", *wall.values(), "s", 0.2, higher_is_better=False),
    ]


def planning(architecture, folder):
    """Rank 0's work under FSDP on a fake group, with no bytes sent. The other workers' messages follow from its own."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORKERS)
    world = Distributed(0, WORKERS, 8, torch.device("cpu"), dist.group.WORLD, dist.group.WORLD)
    state = state_of(architecture, world, "fsdp")
    tensors, own_parts = checkpoint_layout.plan(state, world)

    def planner():
        made = dcp.DefaultSavePlanner()
        made.set_up_planner(state, is_coordinator=True)
        return made

    def moved(item, rank):
        box = checkpoint_layout.box_of(tensors[item.index.fqn], rank)
        offsets, sizes = torch.Size(start for start, _ in box), torch.Size(stop - start for start, stop in box)
        data = dataclasses.replace(item.tensor_data, chunk=ChunkStorageMetadata(offsets, sizes))
        return dataclasses.replace(item, index=MetadataIndex(item.index.fqn, offsets), tensor_data=data)

    own_plan = planner().create_local_plan()
    plans = [
        pickle.dumps(dataclasses.replace(own_plan, items=[moved(item, rank) for item in own_plan.items]))
        for rank in range(WORKERS)
    ]
    reports = [pickle.dumps([part._replace(shard=rank) for part in own_parts]) for rank in range(WORKERS)]

    def ours():
        snapshot, parts = Snapshot(state, world), [part for report in reports for part in pickle.loads(report)]
        checkpoint_store.commit(checkpoint_store.Commit(folder, 1, {}, tensors=snapshot.tensors, parts=parts))

    def theirs():
        (coordinator := planner()).create_local_plan()
        answers, metadata = coordinator.create_global_plan([pickle.loads(plan) for plan in plans])
        metadata.storage_data = {item.index: _StorageInfo("file", 0, 0) for plan in answers for item in plan.items}
        for message in (*answers, metadata):
            pickle.dumps(message)

    contenders = {"ours": ours, "theirs": theirs}
    cpu = alternate({name: lambda each=each: seconds(each, time.thread_time) for name, each in contenders.items()}, 3)
    dist.destroy_process_group()
    work = f"Planning and recording a checkpoint of {architecture.name} with AdamW, under FSDP on {WORKERS} workers"
    return [Row(work, "torch's planner", *cpu.values(), "CPU s", 0.5, higher_is_better=False)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller network")
    architecture = describe("ViT-Ti/16" if parser.parse_args().quick else "ViT-B/16")
    with tempfile.TemporaryDirectory() as folder:
        publish("checkpoint", held_up(architecture, folder) + planning(architecture, folder))


if __name__ == "__main__":
    main()
