import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitrail.pipeline.sampling import order

seeds = st.integers(0, 2**63)
shapes = {"samples": st.integers(1, 400), "batch_size": st.integers(1, 40), "run": st.integers(1, 33), "seed": seeds}


def whole(steps, **shape):
    return order.positions(range(1, steps + 1), range(shape["batch_size"]), **shape)


@given(st.integers(1, 3000), seeds)
def test_a_permutation_hits_everything_once(size, key):
    assert sorted(order.permute(np.arange(size), size, key)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 7, 50])
def test_each_value_lands_anywhere_equally_often(size):
    keys = np.random.default_rng(0).integers(0, 2**63, (8000, 1), dtype=np.uint64)
    places = order.permute(np.tile(np.arange(size), (8000, 1)), size, keys)
    counts = np.array([np.bincount(column, minlength=size) for column in places.T])
    assert np.abs(counts - 8000 / size).max() < 5 * math.sqrt(8000 / size)


def test_neighbours_are_sent_to_unrelated_places():
    places = order.permute(np.arange(100_000), 300_000_000, 5) / 300_000_000
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.01
    assert np.histogram(places, 20, (0, 1))[0].min() > 4700


@given(**shapes, epochs=st.integers(1, 3))
def test_every_sample_is_seen_e_times_once_epoch_es_last_group_ends(epochs, **shape):
    samples, batch_size, run = shape["samples"], shape["batch_size"], shape["run"]
    runs = math.ceil(epochs * samples / run)
    seen = whole(math.ceil(runs / batch_size) * run, **shape)
    assert np.bincount(seen.ravel(), minlength=samples).min() >= epochs
    # Those runs alone are the dataset over and over, with nothing else.
    by_place = seen.reshape(-1, run, batch_size).transpose(0, 2, 1).reshape(-1, run)[:runs]
    assert sorted(by_place.ravel()) == sorted(np.arange(runs * run) % samples)


@given(**shapes)
def test_a_slot_walks_along_one_run(**shape):
    steps = whole(2 * shape["run"], **shape).reshape(2, shape["run"], -1)
    assert ((steps - steps[:, :1]) % shape["samples"] == np.arange(shape["run"])[:, None] % shape["samples"]).all()


@given(**shapes, workers=st.integers(1, 9), start=st.integers(1, 40))
def test_the_order_does_not_depend_on_the_workers_or_on_where_a_run_resumes(workers, start, **shape):
    slices = [order.worker_slots(shape["batch_size"], rank, workers) for rank in range(workers)]
    parts = [order.positions(range(start, 51), slots, **shape) for slots in slices]
    np.testing.assert_array_equal(np.hstack(parts), whole(50, **shape)[start - 1 :])


@given(st.integers(1, 200), st.integers(1, 70))
def test_slices_are_whole_pairs_and_as_even_as_pairs_allow(batch_size, workers):
    slices = [order.worker_slots(batch_size, rank, workers) for rank in range(workers)]
    assert [slot for slots in slices for slot in slots] == list(range(batch_size))
    assert all(slots.start % 2 == 0 for slots in slices)
    pairs = [math.ceil(len(slots) / 2) for slots in slices]
    assert max(pairs) - min(pairs) <= 1


def test_epochs_and_seeds_differ():
    shape = {"samples": 640, "batch_size": 32, "run": 4}
    first, second = whole(40, **shape, seed=0).reshape(2, -1)
    assert (first == second).mean() < 0.05
    assert (first == whole(20, **shape, seed=1).ravel()).mean() < 0.05


@pytest.mark.parametrize(
    ("samples", "mean_bytes", "batch_size", "class_sorted", "run"),
    [
        (1_281_167, 110_000, 4096, False, 19),
        (300_000_000, 20_000, 4096, False, 32),
        (50_000, 900, 512, False, 6),
        (100, 900, 512, False, 1),
        (10**6, 5 * 2**20, 64, False, 1),
        (10**6, 900, 64, True, 1),
    ],
)
def test_the_default_run(samples, mean_bytes, batch_size, class_sorted, run):
    assert order.default_read_run(samples, mean_bytes, batch_size, class_sorted) == run


mixes = st.lists(
    st.tuples(st.integers(1, 200), st.sampled_from([1, 2, 8]), st.floats(0.001, 10)), min_size=2, max_size=4
)


def mixed(mix, steps, slots, batch_size, seed=0):
    samples, runs, weights = zip(*mix, strict=True)
    return order.mixed_positions(
        steps, slots, batch_size=batch_size, samples=samples, runs=runs, weights=weights, seed=seed
    )


@given(mixes, st.integers(1, 40), seeds)
def test_a_mix_keeps_its_weights_and_each_dataset_its_epochs(mix, batch_size, seed):
    owners, positions = mixed(mix, range(1, 161), range(batch_size), batch_size, seed)
    group, total = max(run for _, run, _ in mix), sum(weight for *_, weight in mix)
    for number, (samples, run, weight) in enumerate(mix):
        own = positions[owners == number]
        assert abs(len(own) - owners.size * weight / total) <= group * len(mix) / 2
        counts = np.bincount(own, minlength=samples)
        assert counts.min() >= max(0, len(own) - run + 1) // samples
        assert counts.max() <= math.ceil((len(own) + run) / samples) + 1


@given(mixes, st.integers(1, 40), st.integers(1, 5), st.integers(1, 20))
def test_a_mix_does_not_depend_on_the_workers_or_on_where_a_run_resumes(mix, batch_size, workers, start):
    slices = [order.worker_slots(batch_size, rank, workers) for rank in range(workers)]
    parts = [np.stack(mixed(mix, range(start, 25), slots, batch_size)) for slots in slices]
    expected = np.stack(mixed(mix, range(1, 25), range(batch_size), batch_size))[:, start - 1 :]
    np.testing.assert_array_equal(np.concatenate(parts, axis=2), expected)


def test_every_workers_slice_draws_on_the_whole_mix():
    owners, _ = mixed([(1000, 1, 1), (1000, 1, 3)], range(1, 201), range(64), 64)
    for left, right in pairwise(range(0, 65, 16)):
        assert owners[:, left:right].mean() == pytest.approx(0.75, abs=0.03)


def test_version_1_of_the_order_never_changes():
    assert order.VERSION == 1
    shuffled = order.permute(np.arange(10), 10, 1)
    assert shuffled.tolist() == [6, 7, 2, 1, 9, 8, 0, 4, 5, 3]
    small = order.positions(range(1, 5), range(4), batch_size=4, samples=11, run=2, seed=0)
    assert small.tolist() == [[2, 10, 6, 0], [3, 0, 7, 1], [4, 8, 1, 3], [5, 9, 2, 4]]
    large = order.positions(
        range(10**6, 10**6 + 1), range(4093, 4096), batch_size=4096, samples=303_021_387, run=19, seed=7
    )
    assert large.tolist() == [[240205160, 40801281, 227787254]]
    mix = np.stack(
        order.mixed_positions(
            range(4, 6), range(6), batch_size=6, samples=(50, 9), runs=(4, 1), weights=(0.7, 0.3), seed=3
        )
    )
    assert mix.tolist() == [[[0, 1, 0, 0, 1, 0], [1, 1, 0, 0, 0, 0]], [[39, 0, 31, 43, 6, 3], [8, 2, 32, 12, 24, 44]]]
