"""Checkpoints through damage, failed writes and real S3, on a few plain tensors."""

import errno
import json
import os
import pickle
import threading
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.jobs import local
from tests.outputs import data_files
from tests.proxy import proxy
from vitrail.cluster import storage
from vitrail.errors import Outage, RunError, UserError
from vitrail.model.families import describe
from vitrail.model.families.networks import build
from vitrail.model.training import checkpoint, checkpoint_layout, checkpoint_load, checkpoint_store
from vitrail.model.training.checkpoint_store import MARKER
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.sharding import whole


@pytest.fixture(scope="module")
def world():
    with local.alone() as world:
        yield world


def state_at(step):
    drawn = torch.randn(7, 50, generator=torch.Generator().manual_seed(step))
    odd = {"count": torch.tensor(step), "empty": torch.zeros(0, 3), "mask": drawn[0, :3] > 0}
    return {"kernel": drawn, "turned": drawn.T, "half": drawn[:1].bfloat16(), **odd}


class Said(list):
    def __call__(self, level, message):
        self.append(message)


def save(folder, world, steps, state_at=state_at):
    saver = checkpoint.Saver(str(folder), 2, world, say=(said := Said()))
    for step in steps:
        saver.save(step, state_at(step), {"bad_samples": step}, last=True)
    saver.close()
    return said


def save_as_format_1(folder, world, steps, state_at=state_at):
    for step in steps:
        location = checkpoint_store.new_location(str(folder), step, "0")
        dcp.save(state_at(step), checkpoint_id=location, process_group=world.host_group)
        if world.is_main:
            storage.write_json(f"{location}/{MARKER}", 1, {"step": step, "counters": {"bad_samples": step}})
        world.all_reduce([0])


def resumed(folder, world, laid_out=state_at):
    """The step, whose state and counters have come back exactly, and what was said."""
    state = laid_out(0)
    commit = checkpoint_load.resume(str(folder), state, world, said := Said())
    step = commit.step if commit else 0
    torch.testing.assert_close({name: whole(each) for name, each in state.items()}, state_at(step), rtol=0, atol=0)
    assert not commit or commit.counters == {"bad_samples": step}
    return step, "\n".join(said)


def steps_in(folder):
    return [int(name.split("-")[1]) for name in storage.names(str(folder))]


def test_the_files_are_as_the_manual_says(world, tmp_path):
    save(tmp_path, world, [4], lambda _: {"a": torch.tensor([[1, 2], [3, 4]]).short().T, "b": torch.tensor(1.0)})
    [folder] = tmp_path.glob("step-000000004-*")
    data, marker = (folder / "00000-00000.bin").read_bytes(), json.loads((folder / MARKER).read_text())
    assert data == bytes.fromhex("0100 0300 0200 0400").ljust(16, b"\0") + bytes.fromhex("0000803f").ljust(16, b"\0")
    assert marker.pop("checksum") == f"{zlib.crc32(json.dumps(marker).encode()):08x}"
    assert marker == {
        "format": 2,
        "step": 4,
        "counters": {"bad_samples": 4},
        "tensors": {"a": ["int16", [2, 2], 0, 1], "b": ["float32", [], 0, 1]},
        "parts": [[0, 0, 2, 32, f"{zlib.crc32(data):08x}"]],
    }


def flip(file, bit):
    data = bytearray(file.read_bytes())
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    file.write_bytes(data)


def replace(file, old, new):
    file.write_text(file.read_text().replace(old, new))


DAMAGE = {
    "flipped": lambda data, marker: flip(data, 8 * data.read_bytes().index(state_at(2)["kernel"].numpy().tobytes())),
    "cut": lambda data, marker: os.truncate(data, data.stat().st_size // 2),
    "emptied": lambda data, marker: data.write_bytes(b""),
    "missing": lambda data, marker: data.unlink(),
    "marker-cut": lambda data, marker: os.truncate(marker, 20),
    "marker-zeroed": lambda data, marker: marker.write_bytes(bytes(marker.stat().st_size)),
    "marker-changed": lambda data, marker: replace(marker, '"step": 2', '"step": 3'),
}


@pytest.mark.parametrize("write", [save, save_as_format_1])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(world, tmp_path, damage, write):
    write(tmp_path, world, [1, 2])
    assert resumed(tmp_path, world) == (2, "")
    newest = checkpoint_store.latest(str(tmp_path))
    DAMAGE[damage](Path(data_files(newest)[0]), Path(newest.location, MARKER))
    step, said = resumed(tmp_path, world)
    assert step == 1 and said.startswith(f"The checkpoint {newest.location} is damaged")
    assert checkpoint_store.latest(str(tmp_path)).step == 1  # so `plan` knows too


@given(bit=st.integers(0, 2**16), in_marker=st.booleans())
def test_no_flipped_bit_is_ever_loaded(world, tmp_path_factory, bit, in_marker):
    save(folder := tmp_path_factory.mktemp("flipped"), world, [1, 2])
    newest = checkpoint_store.latest(str(folder))
    flip(Path(newest.location, MARKER) if in_marker else Path(data_files(newest)[0]), bit)
    assert resumed(folder, world)[0] == 1 or in_marker  # which has white space, where a change may mean nothing


@pytest.mark.parametrize("field", ["offset", "length"])
def test_format_1_metadata_that_points_at_another_tensor_is_damage(world, tmp_path, field):
    save_as_format_1(tmp_path, world, [1, 2], lambda step: state_at(step) | {"twin": -state_at(step)["kernel"]})
    [file] = tmp_path.glob("step-*2-*/.metadata")
    metadata = pickle.loads(file.read_bytes())
    places = {index.fqn: place for index, place in metadata.storage_data.items()}
    setattr(places["kernel"], field, places["twin"].offset + (field == "length") * 2**40)
    file.write_bytes(pickle.dumps(metadata))
    assert resumed(tmp_path, world)[0] == 1


def test_with_no_sound_checkpoint_the_state_is_untouched(world, tmp_path):
    save(tmp_path, world, [1])
    flip(next(tmp_path.glob("*/*.bin")), 0)
    step, said = resumed(tmp_path, world)
    assert step == 0 and "starts again from step 1" in said


def test_a_damaged_checkpoint_does_not_count_among_those_kept(world, tmp_path):
    save(tmp_path, world, [1, 2])
    next(tmp_path.glob("step-*2-*/*.bin")).unlink()
    save(tmp_path, world, [3])
    assert steps_in(tmp_path) == [1, 2, 3]
    save(tmp_path, world, [4])
    assert steps_in(tmp_path) == [3, 4]


def test_a_newer_format_or_another_network_is_an_error_and_not_damage(world, tmp_path):
    save(tmp_path, world, [1])
    with pytest.raises(RunError, match=r"has no kernel of shape \[3\]"):
        checkpoint_load.resume(str(tmp_path), {"kernel": torch.zeros(3)}, world, Said())
    next(tmp_path.glob(f"*/{MARKER}")).write_text('{"format": 3}')
    with pytest.raises(UserError, match=r"format 3, .* Upgrade"):
        resumed(tmp_path, world)


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), Outage("s3://bucket does not answer.")])
@pytest.mark.parametrize("part", [(checkpoint.Snapshot, "write"), (checkpoint_store, "commit")], ids=["data", "marker"])
def test_a_failed_save_is_told_and_the_next_one_works(world, tmp_path, monkeypatch, part, error):
    saver = checkpoint.Saver(str(tmp_path), 2, world, say=(said := Said()))
    for step in (1, 2, 3):
        with monkeypatch.context() as patch:
            if step == 2:
                patch.setattr(*part, failing(error))
            saver.save(step, state_at(step), {"bad_samples": step})
            saver.wait()
        assert saver.saved_step == resumed(tmp_path, world)[0] == (1 if step == 2 else step)
    [warning] = said
    assert "step 2 was not saved" in warning and str(error) in warning and steps_in(tmp_path) == [1, 3]


def test_a_bug_in_the_background_is_raised(world, tmp_path):
    saver = checkpoint.Saver(str(tmp_path), 2, world, before_commit=failing(ZeroDivisionError()))
    saver.save(1, state_at(1), {})
    with pytest.raises(ZeroDivisionError):
        saver.close()


def test_a_stuck_write_holds_up_no_later_save_and_keeps_its_own_values(world, tmp_path, monkeypatch):
    thawed, write = threading.Event(), checkpoint.Snapshot.write
    monkeypatch.setattr(checkpoint.Snapshot, "write", lambda *given: thawed.wait() and write(*given))
    monkeypatch.setattr(checkpoint, "PATIENCE_SECONDS", 0)
    saver = checkpoint.Saver(str(tmp_path), 2, world, spared=3, say=(said := Said()))
    assert not saver.is_writing
    for step in (1, 2, 3):
        saver.save(step, state_at(step), {"bad_samples": step})
    assert saver.is_writing and saver.saved_step is None
    thawed.set()
    saver.close()
    assert not saver.is_writing and len(said) == 1 and said[0].startswith("No checkpoint at step 2")
    assert steps_in(tmp_path) == [1, 3] and resumed(tmp_path, world)[0] == 3
    checkpoint_store.remove(checkpoint_store.latest(str(tmp_path)).location)
    assert resumed(tmp_path, world)[0] == 1


def test_the_writing_thread_opens_no_cuda_context(world, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", failing(AssertionError("a context on GPU 0")))
    assert save(tmp_path, world, [1]) == [] and steps_in(tmp_path) == [1]


def test_256_replicas_write_each_byte_once_and_none_holds_much():
    state = build(describe("ViT-B/16")).network.state_dict()
    sizes = [tensor.nbytes for tensor in state.values()]
    worlds = (Distributed(rank, 256, 8, torch.device("cpu"), None, None) for rank in range(256))
    shares = [checkpoint_layout.plan(state, world)[1] for world in worlds]
    assert [i for parts in shares for part in parts for i in range(part.start, part.stop)] == list(range(len(state)))
    assert max(sum(part.size for part in parts) for parts in shares) <= sum(sizes) / 256 + max(sizes)


def on_three_workers(world, folder):
    mesh = init_device_mesh("cpu", (world.size,))

    def sharded_at(step):  # `kernel` is cut unevenly, `turned` across, and `half` leaves two workers nothing
        state = state_at(step)
        for name, axis in {"kernel": 0, "turned": 1, "half": 0}.items():
            state[name] = distribute_tensor(state[name], mesh, [Shard(axis)], src_data_rank=None)
        return state

    for write, name in [(save, "*-00002.bin"), (save_as_format_1, "__2_0.distcp")]:
        write(own := folder / write.__name__, world, [1, 2], sharded_at)
        assert resumed(own, world, sharded_at)[0] == resumed(own, world)[0] == 2
        if world.is_main:  # only the last worker reads this file
            file = next(own.glob(f"step-*2-*/{name}"))
            flip(file, 8 * file.read_bytes().index(state_at(2)["kernel"][6].numpy().tobytes()))
        step, said = resumed(own, world, sharded_at)
        assert step == 1 and ("is damaged" in said) == world.is_main

    if world.rank == 1:
        checkpoint.Snapshot.write = failing(OSError("its disk is gone"))
    said = save(folder / "save", world, [3], sharded_at)
    assert resumed(folder / "save", world)[0] == 1
    return said


def test_what_one_worker_finds_holds_for_all(tmp_path):
    [warning] = local.together(3, on_three_workers, tmp_path)
    assert "step 3 was not saved: worker 1: its disk is gone" in warning


def test_a_save_outlasts_a_spell_of_internal_errors(world, minio, bucket, monkeypatch):
    with proxy(minio) as network:
        monkeypatch.setenv("AWS_ENDPOINT_URL", network.url)
        network.error, next_fault = 500, network.next_fault

        def counted():
            network.error = 500 if network.counts["refused"] < 3 else None
            return next_fault()

        network.next_fault = counted
        assert save(bucket, world, [1]) == [] and network.counts["refused"] == 3
        assert resumed(bucket, world) == (1, "")


@pytest.mark.parametrize("write", [save, save_as_format_1])
def test_an_outage_while_reading_is_not_taken_for_damage(world, tmp_path, monkeypatch, write):
    write(tmp_path, world, [1, 2])
    read, fail = storage.read, failing(Outage("no answer"))
    with monkeypatch.context() as patch, pytest.raises(Outage):
        patch.setattr(storage, "read", lambda file: read(file) if file.endswith(MARKER) else fail())
        resumed(tmp_path, world)
    assert resumed(tmp_path, world) == (2, "")


def test_rights_to_one_prefix_are_enough_to_save_prune_copy_and_resume(world, minio, bucket, monkeypatch):
    import botocore.session

    arn = bucket.replace("s3://", "arn:aws:s3:::")
    listing = {"Action": ["s3:ListBucket"], "Resource": [arn], "Condition": {"StringLike": {"s3:prefix": ["own/*"]}}}
    objects = {"Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], "Resource": [f"{arn}/own/*"]}
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in (listing, objects)]}
    sts = botocore.session.get_session().create_client("sts", endpoint_url=minio)
    keys = sts.assume_role(RoleArn="arn:aws:iam:::role/any", RoleSessionName="test", Policy=json.dumps(policy))
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey", "SESSION_TOKEN": "SessionToken"}
    for variable, name in names.items():
        monkeypatch.setenv(f"AWS_{variable}", keys["Credentials"][name])
    assert resumed(f"{bucket}/own/one", world) == (0, "")
    assert save(f"{bucket}/own/one", world, [1, 2, 3]) == [] and steps_in(f"{bucket}/own/one") == [2, 3]
    checkpoint_store.copy(checkpoint_store.latest(f"{bucket}/own/one"), f"{bucket}/own/two")
    assert resumed(f"{bucket}/own/two", world) == (3, "")
    assert "was not saved" in save(f"{bucket}/other", world, [1])[0]
