import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline import numbered
from vitrail.errors import UserError
from vitrail.pipeline.dataset import Dataset, shared_numbering
from vitrail.pipeline.sampling.support import support_sets


@dataclass(frozen=True)
class Counted:
    """An index of any size with no files: sample i has the label i mod `classes`."""

    samples: int = 100
    classes: int = 3
    class_names: tuple[str, ...] | None = None
    string_labels: bool = False
    digest: str = "digest"
    used: tuple[int, ...] | None = None  # the labels that `class_counts` shows; None is all

    @property
    def manifest(self):
        return {"check": self.digest}

    @property
    def class_counts(self):
        return np.array([self.used is None or label in self.used for label in range(self.classes)], int)

    def labels(self, ids):
        return (np.asarray(ids)[:, None] % self.classes).astype(np.int32)


def named(*names, strings=False):
    return Dataset("-".join(names), Counted(100, len(names), names, strings))


def all_ids(dataset):
    return dataset.ids(np.arange(dataset.samples))


@given(st.integers(20, 5000), st.floats(0.1, 0.45), st.floats(0.55, 0.9))
def test_slices_partition_a_dataset_and_prefixes_nest(samples, a, b):
    def ids(*bounds):
        return all_ids(Dataset("d", Counted(samples), bounds)).tolist()

    assert sorted(ids(0, a) + ids(a, b) + ids(b, 1)) == list(range(samples))
    assert set(ids(0, a)) < set(ids(0, b))
    assert ids(a, b) == sorted(ids(a, b))
    assert len(ids(0, a)) == round(a * samples)


def test_a_large_dataset_is_sliced_in_blocks_and_its_short_last_block_counts():
    index = Counted(3 * 2**20 + 2)
    halves = [all_ids(Dataset("d", index, bounds)) for bounds in ((0, 0.5), (0.5, 1))]
    np.testing.assert_array_equal(np.sort(np.concatenate(halves)), np.arange(index.samples))
    assert all((ids[:300].reshape(-1, 3) % 3 == [0, 1, 2]).all() for ids in halves)


def test_a_slice_of_300_million_samples_needs_a_few_megabytes():
    tracemalloc.start()
    holdout = Dataset("d", Counted(300_000_000), (0.99, 1))
    ids = holdout.ids(np.linspace(0, holdout.samples - 1, 1000).astype(np.int64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 2**20
    assert holdout.samples == pytest.approx(3_000_000, abs=600)
    assert np.histogram(ids, 10, (0, 300_000_000))[0].min() > 80


def test_the_slices_of_version_1_never_change():
    assert all_ids(Dataset("d", Counted(100), (0.95, 1))).tolist() == [1, 6, 22, 48, 85]
    assert Dataset("d", Counted(14_197_122), (0, 0.01)).ids(np.array([0, 13, 140_000])).tolist() == [312, 637, 14001458]


@pytest.mark.parametrize("bounds", [(0.5, 0.5), (0.6, 0.2), (-0.1, 1), (0, 99), (0, 0.001), (0, float("nan"))])
def test_an_empty_or_impossible_slice_names_its_key(bounds):
    with pytest.raises(UserError, match=r"datasets\.holdout\.slice"):
        Dataset("holdout", Counted(), bounds)


def test_identity_follows_the_content_and_not_the_name():
    cats = named("cat", "dog")
    assert cats.identity() == replace(cats, name="other", slice=(0.0, 1.0)).identity()
    assert cats.identity() == cats.numbered_as(3, ("cat", "dog", "eel")).identity()
    assert cats.identity() != cats.numbered_as(2, ("dog", "cat")).identity()
    assert cats.identity() != replace(cats, slice=(0, 0.5)).identity()


@pytest.mark.parametrize("strings", [False, True])
def test_a_split_with_some_of_the_classes_takes_the_training_sets_numbers(strings):
    test = named("cat", "eel", strings=strings).numbered_as(3, ("cat", "dog", "eel"))
    assert (test.classes, test.class_names) == (3, ("cat", "dog", "eel"))
    assert test.labels(np.arange(2)).tolist() == [[0], [2]]


def test_numbers_stand_when_the_same_names_repeat():
    assert named("crane", "crane").numbered_as(2, ("crane", "crane")).label_map is None


@pytest.mark.parametrize(
    ("dataset", "names", "message"),
    [
        (named("cat", "yak", strings=True), ("cat", "dog"), "class 'yak'"),
        (named("ant", "cat"), ("cat", "dog"), "class 'ant'"),
        (named("cat", strings=True), None, "no names"),
        (Dataset("val", Counted(classes=3)), None, "val has labels up to 2, but the model has 2 classes"),
    ],
)
def test_a_label_that_cannot_fit_is_refused(dataset, names, message):
    with pytest.raises(UserError, match=message):
        dataset.numbered_as(2, names)


def test_a_mix_has_the_union_of_named_classes():
    (pets, farm), classes, names = shared_numbering(
        [named("cat", "dog", strings=True), named("cow", "dog", strings=True)]
    )
    assert (classes, names) == (3, ("cat", "cow", "dog"))
    assert (pets.label_map, farm.label_map) == ((0, 2), (1, 2))
    assert shared_numbering([named("dog", "cat"), named("cow", "dog")])[2] == ("dog", "cat", "cow")


@pytest.mark.parametrize(
    ("one", "other", "names"),
    [
        (("Big_Cat", "dog"), ("big cat", "eel"), ("Big_Cat", "dog", "eel")),
        (("1", "2"), ("02", "03"), ("1", "2", "03")),
        (("tench", "goldfish"), ("n01443537",), ("tench", "goldfish")),
        (("a", "b"), ("A", "B"), ("a", "b", "A", "B")),
        (("turkey", "dog"), ("Turkey", "turkey"), ("turkey", "dog", "Turkey")),
    ],
)
def test_a_mix_has_one_class_for_a_name_that_is_spelt_in_two_ways(one, other, names):
    assert shared_numbering([named(*one), named(*other)])[2] == names


def test_a_mix_of_bare_numbers_keeps_them_and_cannot_take_in_names():
    small, large = Dataset("small", Counted(classes=3)), Dataset("large", Counted(classes=5))
    datasets, classes, names = shared_numbering([small, large])
    assert (classes, names, [each.classes for each in datasets]) == (5, None, [5, 5])
    with pytest.raises(UserError, match=r"classnames\.txt beside the shards of small"):
        shared_numbering([named("cat", strings=True), small])


def test_support_sets_hold_their_class_nest_and_stay_in_the_slice():
    dataset = Dataset("d", Counted(200_000, 7), (0.2, 0.9))
    sets = support_sets(dataset, 25, 3, seed=0)
    assert (sets % 7 == np.arange(7)[:, None]).all()
    assert np.isin(sets, all_ids(dataset)).all()
    assert all(len(np.unique(draw)) == 7 * 25 for draw in sets)
    np.testing.assert_array_equal(support_sets(dataset, 5, 2, seed=0), sets[:2, :, :5])
    assert (sets[0] != sets[1]).all()
    assert (sets != support_sets(dataset, 25, 3, seed=1)).all()
    assert np.histogram(sets, 4, (0, 200_000))[0].min() > 100  # from all over the dataset


def test_a_class_with_too_few_samples_gives_what_it_has(tmp_path):
    dataset = numbered.dataset(tmp_path, [12], label=lambda n: 0 if n < 10 else 2)
    (full, absent, short), *_ = support_sets(dataset, 4, 1, seed=0).tolist()
    assert set(full) < set(range(10))
    assert absent == [-1] * 4
    assert (sorted(short[:2]), short[2:]) == ([10, 11], [-1, -1])
