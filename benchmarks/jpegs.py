"""What could make a photograph cheaper to crop: python -m benchmarks.jpegs PREFIX

PREFIX holds another libjpeg-turbo and its `jpegtran`: `micromamba create -p PREFIX -c conda-forge libjpeg-turbo`.
"""

import argparse
import functools
import io
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import shards
from benchmarks.compare import Row, alternate, publish
from vitrail.pipeline.decoding import jpeg
from vitrail.pipeline.decoding.crop import CROP_DRAWS, Crop
from vitrail.pipeline.decoding.decode import decode

CROPS = 3  # of each photograph


def microseconds(files, library):
    """Of CPU time for a training crop."""
    out, draws = np.empty((224, 224, 3), np.uint8), np.random.default_rng(0).random((len(files) * CROPS, CROP_DRAWS))
    with mock.patch.object(jpeg, "_TURBO", library):
        started = time.process_time()
        for file, its_draws in zip(files * CROPS, draws, strict=True):
            decode(file, out, Crop("inception"), its_draws)
    return 1e6 * (time.process_time() - started) / len(draws)


def saved_again(file):
    Image.open(io.BytesIO(file)).convert("RGB").save(again := io.BytesIO(), "JPEG", quality=90)
    return again.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    prefix, photos = parser.parse_args().prefix, shards.images_in(shards.PHOTOS)
    with mock.patch("importlib.util.find_spec", lambda _: SimpleNamespace(origin=str(prefix / "lib/libturbojpeg.so"))):
        other = jpeg._load()

    def transcoded(*options):
        return [subprocess.check_output([prefix / "bin/jpegtran", *options], input=file) for file in photos]

    cases = {
        "As it is": (photos, jpeg._TURBO),
        "The other library": (photos, other),
        "Optimised Huffman tables": (transcoded("-optimize"), jpeg._TURBO),
        "A restart marker for each row of blocks": (transcoded("-restart", "1"), jpeg._TURBO),
        "Saved again at quality 90": (list(map(saved_again, photos)), jpeg._TURBO),
    }
    found = alternate({name: functools.partial(microseconds, *case) for name, case in cases.items()}, 15)
    usual = found.pop("As it is")
    publish("jpegs", [Row(name, "as it is", figure, usual, "µs", None, False) for name, figure in found.items()])


if __name__ == "__main__":
    main()
