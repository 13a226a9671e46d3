"""Matching a dataset's classes with a model's."""

import pytest
from timm.data import ImageNetInfo

from tests.pipeline.test_dataset import Counted, named
from vitrail.errors import UserError
from vitrail.pipeline.dataset import Dataset

SYNSETS = tuple(ImageNetInfo().label_names())
WORDS = tuple(ImageNetInfo().label_descriptions())
THINGS = tuple(f"thing {number}" for number in range(1000))


def bare(*labels):
    return Dataset("bare", Counted(classes=max(labels) + 1, used=labels))


def numbers_in(dataset, model):
    """`model` is its class names, or their count if it has none."""
    classes, names = (model, None) if isinstance(model, int) else (len(model), model)
    found = dataset.numbered_as(classes, names).label_map or range(dataset.classes)
    return [number for number, count in zip(found, dataset.index.class_counts, strict=True) if count]


@pytest.mark.parametrize(
    ("dataset", "model", "expected"),
    [
        (named("Big_Cat", "dog"), ("dog", "big cat"), [1, 0]),
        (named("0", "1", "10", "2"), tuple("abcdefghijk"), [0, 1, 10, 2]),
        (Dataset("val", Counted(9, 3, ("ant", "cat", "dog"), used=(1, 2))), ("dog", "cat"), [1, 0]),
        (named("02", "10"), ("1", "10", "2"), [2, 1]),
        (named("0", "7"), ("7", "A", "0"), [2, 0]),
        (bare(0, 1, 2), ("0", "2", "1"), [0, 2, 1]),
        (bare(1, 2, 3, 4), ("1", "2", "3", "4", "5"), [0, 1, 2, 3]),
        (bare(1, 2, 3), ("1", "2", "3"), [0, 1, 2]),
        (bare(0, 1, 2), ("cat", "dog", "eel"), [0, 1, 2]),
        (bare(*range(8)), 10, list(range(8))),
        (bare(*range(0, 1000, 10)), WORDS, list(range(0, 1000, 10))),
        (bare(*range(1, 1001)), ("background", *THINGS), list(range(1, 1001))),
    ],
)
def test_classes_match_by_name_or_by_value(dataset, model, expected, caplog):
    assert numbers_in(dataset, model) == expected and not caplog.text


@pytest.mark.parametrize("model", [WORDS, SYNSETS, 1000], ids=["words", "synsets", "unnamed"])
def test_imagenets_synsets_and_words_are_the_same_classes(model):
    assert numbers_in(named(*SYNSETS), model) == numbers_in(named(*WORDS), model) == list(range(1000))
    assert numbers_in(named("n03126707", "n01440764", "n02012849"), model) == [517, 0, 134]  # two are called crane
    assert numbers_in(named("church", "English_springer"), model) == [497, 217]
    reworded = [words.partition(",")[0] if number % 5 else f"my {words}" for number, words in enumerate(WORDS)]
    assert numbers_in(named(*reworded), model) == list(range(1000))


def test_synsets_find_their_classes_wherever_the_model_has_them():
    assert numbers_in(named(*SYNSETS), ("background", *WORDS)) == list(range(1, 1001))
    assert numbers_in(named(*SYNSETS[:2]), (WORDS[1], WORDS[0], *WORDS[2:])) == [1, 0]
    assert numbers_in(named("n01440764"), 21843) == [ImageNetInfo("imagenet-21k-goog").label_names().index("n01440764")]


@pytest.mark.parametrize(
    ("dataset", "model", "message"),
    [
        (named("boat", "toad"), ("frog", "ship"), "class 'boat'"),
        (named("x", "yak", "z"), tuple("xyz"), "class 'yak'"),
        (named("cat", "dog"), 2, "no names"),
        (named(*SYNSETS), THINGS, "class 'n01440764'"),
        (named("crane"), WORDS, "not just once"),
        (named("1", "2", "3"), tuple("abc"), "labels up to 3"),
        (named("2019", "2020"), tuple("abc"), "labels up to 2020"),
        (bare(0, 1, 2, 3, 4), ("1", "2", "3", "4", "5"), "class 0, which is not among"),
        (bare(*range(10)), WORDS, "classnames.txt"),
        (bare(0, 3, 9), WORDS, "classnames.txt"),
        (named(*map(str, range(10))), 1000, "classnames.txt"),
        (bare(*range(1000)), ("background", *THINGS), "1,001 classes .background"),
        (bare(0, 10, 990), 1001, "1,001 classes"),
    ],
)
def test_classes_that_could_only_be_paired_by_position_are_refused(dataset, model, message):
    with pytest.raises(UserError, match=message):
        numbers_in(dataset, model)
