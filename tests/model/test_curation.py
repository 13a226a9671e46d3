"""The methods that clean a collection, against exact answers and scikit-learn."""

import tarfile

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from tests.copies import copy_of
from vitrail.model.curation import balance, copies, labels, neighbours
from vitrail.model.curation.vectors import UNIT, kmeans, quantise
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import decode


def clustered(count, classes=40, width=32, spread=0.5, seed=0):
    random = np.random.default_rng(seed)
    members = random.integers(classes, size=count)
    points = random.normal(size=(classes, width))[members] + spread * random.normal(size=(count, width))
    return quantise(torch.tensor(points)), torch.tensor(members)


@pytest.mark.parametrize(("count", "least"), [(500, 1), (10_000, 0.98)])
def test_the_nearest_better_neighbour_is_that_of_an_exact_search(count, least):
    vectors, _ = clustered(count)
    found = neighbours.better_neighbours(vectors, torch.ones(count, dtype=torch.bool), 1)
    scores = vectors.float() @ vectors.float().T
    exact = scores.masked_fill_(torch.ones(count, count, dtype=torch.bool).triu(), -torch.inf).amax(1)
    assert (found.better < found.worse).all() and (found.score == scores[found.worse, found.better]).all()
    assert (found.score == exact[found.worse]).sum() >= least * (count - 1)


@pytest.mark.parametrize("rows", [3, 500, 2500])  # fewer than the neighbours, one tile, and several
def test_several_neighbours_are_distinct_and_come_nearest_first(rows):
    vectors, _ = clustered(rows, classes=rows)
    found = neighbours.better_neighbours(vectors, torch.ones(rows, dtype=torch.bool), 4)
    scores = vectors.float() @ vectors.float().T
    exact = torch.cat([scores[row, :row].topk(min(row, 4)).values for row in range(rows)])
    assert torch.equal(found.score, exact) and torch.equal(scores[found.worse, found.better], exact)
    assert len(set(zip(found.worse.tolist(), found.better.tolist(), strict=True))) == len(exact)


def test_a_placeholder_that_repeats_is_paired_with_its_first_and_a_visitor_meets_only_members():
    vectors, _ = clustered(3)
    found = neighbours.better_neighbours(vectors[[0, 1, *[2] * 50_000]], torch.arange(50_002) >= 2, 1)
    assert found.worse.tolist() == list(range(2, 50_002)) and set(found.better[1:].tolist()) == {2}


def test_products_of_quantised_vectors_are_exact_in_float32():
    vectors, _ = clustered(200, width=1024)
    assert torch.equal((vectors.float() @ vectors.float().T).long(), vectors.long() @ vectors.long().T)
    assert (kmeans(vectors, 5).float().norm(dim=1) / UNIT - 1).abs().max() < 1e-3


def thumbnails(images):
    pixels = np.empty((len(images), copies.SIDE, copies.SIDE, 3), np.uint8)
    for data, out in zip(images, pixels, strict=True):
        decode(data, out, Crop("squash"))
    return torch.tensor(pixels)


def test_copies_of_photographs_are_told_from_other_photographs_and_from_another_colour(photos):
    with tarfile.open(photos) as tar:
        images = [tar.extractfile(member).read() for member in tar if member.name.endswith("jpg")]
    originals, sides = thumbnails(images), torch.full((len(images),), 200)
    planted = thumbnails([copy_of(data, number)[1] for number, data in enumerate(images)])
    assert copies.are_copies(originals, planted, sides).sum() >= 97
    assert not copies.are_copies(originals, planted.roll(1, 0), sides).any()
    is_colourful = (originals[..., 0].float() - originals[..., 2]).abs().mean((1, 2)) > 30
    assert is_colourful.sum() > 10 and not copies.are_copies(originals, originals.flip(3), sides)[is_colourful].any()


def test_tiny_images_of_one_thing_are_not_copies():
    from sklearn.datasets import load_digits

    pixels = torch.tensor(load_digits().images[:500] * 15)
    nearest = torch.cdist(pixels.flatten(1), pixels.flatten(1)).fill_diagonal_(torch.inf).argmin(1)
    large = torch.nn.functional.interpolate(pixels[:, None], copies.SIDE, mode="bilinear")
    digits, sides = large.byte().permute(0, 2, 3, 1).expand(-1, -1, -1, 3), torch.full((500,), 8)
    assert not copies.are_copies(digits, digits[nearest], sides).any()
    assert copies.are_copies(digits, digits + 1, sides).all()


def test_blank_images_are_copies_only_of_their_own_shade():
    blanks = torch.tensor([[0, 0], [255, 255], [0, 255]], dtype=torch.uint8)[..., None, None, None].expand(
        3, 2, 32, 32, 3
    )
    assert copies.are_copies(blanks[:, 0], blanks[:, 1], torch.full((3,), 64)).tolist() == [True, True, False]


def judged(vectors, given, classes):
    folds, sums = torch.arange(len(vectors)) % labels.FOLDS, labels.Sums.zeros(classes, vectors.shape[1])
    sums.add(vectors, given, folds)
    logits = labels.OutOfFold(sums).logits(vectors, folds)
    noise = labels.Noise.fit(logits, given)
    return logits, noise, noise.judge(logits, given)


def test_each_fold_is_judged_as_scikit_learn_would_from_the_others():
    vectors, given = clustered(5000, classes=6, spread=3)
    held = torch.arange(5000) % labels.FOLDS == 2
    oracle = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(vectors[~held].numpy(), given[~held].numpy())
    assert (judged(vectors, given, 6)[0][held].argmax(1).numpy() == oracle.predict(vectors[held].numpy())).mean() > 0.99


@pytest.mark.parametrize("rate", [0, 0.2])
def test_the_share_of_wrong_labels_is_found_and_clean_labels_are_left_alone(rate):
    vectors, true = clustered(4000, classes=6, spread=1.5)
    is_changed = torch.arange(4000) < rate * 4000
    given = torch.where(is_changed, (true + 1 + torch.arange(4000) // 5 % 5) % 6, true)
    given[-1] = 6  # a class of one image cannot be judged
    _, noise, scores = judged(vectors, given, 7)
    assert noise.rate == pytest.approx(rate, abs=0.03) and scores[-1].isnan()
    assert ((scores < 0.5) != is_changed).float().mean() < (0.02 if rate else 0.002)


def test_a_budget_is_spread_evenly_over_coarse_clusters_and_then_over_fine_ones():
    fine = np.repeat(np.arange(4, dtype=np.int16), [1000, 20, 500, 7])
    chosen = balance.choose_evenly(fine, np.array([0, 0, 1, 2]), 107, seed=0)
    assert np.bincount(fine[chosen]).tolist() == [30, 20, 50, 7]
    assert balance.choose_evenly(fine, np.array([0, 0, 1, 2]), 10**9, seed=0).all()
