"""Several crops of each image, from one read and one decode."""

from dataclasses import replace

import numpy as np
import pytest

from tests.pipeline import numbered
from tests.pipeline.numbered import train_sampler
from tests.pipeline.pictures import saved, scene
from vitrail.pipeline.decoding import decode
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading import local
from vitrail.pipeline.loading.chunks import Chunking
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.sampling.order import worker_slots


def repeated(*datasets, count=3, **settings):
    return replace(train_sampler(*datasets, **settings), crops_per_image=count)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs that the decoder may shrink by 1 to 8 for a crop of 8 px, and some junk."""

    def image(number):
        return b"junk" if number % 7 == 3 else saved(scene(40 + 3 * number, 90, number), progressive=number % 5 == 0)

    return numbered.dataset(tmp_path_factory.mktemp("photos"), [25, 15], image=image)


def test_a_batch_repeats_the_images_of_a_smaller_one_and_no_pair_holds_one_twice(photos):
    steps = range(1, 6)
    _, ids = repeated(photos, batch_size=22).picks(steps, range(22))
    _, plain = train_sampler(photos, batch_size=8).picks(steps, range(8))
    np.testing.assert_array_equal(ids, plain[:, [0, 1] * 3 + [2, 3] * 3 + [4, 5] * 3 + [6, 7] * 2])
    assert (ids[:, ::2] != ids[:, 1::2]).all() and len(np.unique(ids)) == 40


@pytest.mark.parametrize(("count", "batch_size", "crop"), [(3, 22, "inception"), (2, 13, "inception"), (4, 11, "none")])
def test_any_number_of_workers_get_the_same_batch(photos, count, batch_size, crop):
    sampler, steps = repeated(photos, photos, count=count, batch_size=batch_size, crop=crop), range(3, 7)
    whole = list(local.read(sampler, steps, range(batch_size)))
    assert 0 < sum(len(batch.bad) for batch in whole) == sum((batch.weights == 0).sum() for batch in whole)
    for workers in (3, 12):
        readers = (local.read(sampler, steps, worker_slots(batch_size, rank, workers)) for rank in range(workers))
        for batch, *parts in zip(whole, *readers, strict=True):
            assert sum((part.bad for part in parts), ()) == batch.bad
            for name in ("images", "labels", "weights", "ids"):
                np.testing.assert_array_equal(np.concatenate([getattr(p, name) for p in parts]), getattr(batch, name))


def test_each_image_is_fetched_once_and_each_slot_has_the_crop_that_its_draws_give(tmp_path, monkeypatch):
    fetched, fetch = [], local.fetch
    monkeypatch.setattr(local, "fetch", lambda index, ids, **_: fetched.extend(ids) or fetch(index, ids))
    [batch] = local.read(repeated(numbered.dataset(tmp_path, [40]), batch_size=12), range(2, 3), range(12))
    assert sorted(fetched) == sorted(set(batch.ids)) and len(fetched) == 4
    alone = np.empty_like(batch.images)
    for out, number, draws in zip(alone, batch.ids, uniform(0, "crop", 2, range(12), decode.CROP_DRAWS), strict=True):
        decode.decode(numbered.image(int(number)), out, Crop("inception"), draws)
    np.testing.assert_array_equal(batch.images, alone)


def test_crops_of_a_jpeg_that_are_decoded_together_are_those_decoded_alone():
    data, crop, draws = saved(scene(400, 300)), Crop("inception"), uniform(0, "crop", 1, range(3), decode.CROP_DRAWS)
    together, alone = np.empty((2, 3, 160, 160, 3), np.uint8)
    decode.decode_crops(data, together, tuple(((160, 160), crop, own) for own in draws.tolist()))
    for out, own in zip(alone, draws, strict=True):
        decode.decode(data, out, crop, own)
    np.testing.assert_allclose(together.astype(int), alone, atol=1)


def test_chunks_are_cut_between_blocks():
    chunks = Chunking(range(4, 26), samples=5, window=1, ahead=2, group=1, block=6).chunks(range(1, 2))
    assert [chunk.slots for chunk in chunks] == [range(4, 6), range(6, 12), range(12, 18), range(18, 26)]
