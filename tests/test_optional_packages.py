"""Each fallback, in a process that really lacks the package that it stands in for."""

import subprocess

import numpy as np
import pytest

from tests.environments import ROOT, python_without
from tests.pipeline.pictures import saved, scene
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import CROP_DRAWS, decode
from vitrail.pipeline.decoding.resize import RADII
from vitrail.pipeline.rng import uniform

DECODERS = "cykooz.resizer", "turbojpeg"


def crops():
    """Return crops of a large and a small image, in each format, by each mode and filter."""
    files = [saved(scene(*size), format) for size in ((500, 375), (20, 30)) for format in ("JPEG", "PNG")]
    cases = [
        (data, Crop(mode, interpolation=name)) for data in files for mode in ("inception", "center") for name in RADII
    ]
    out = np.zeros((len(cases), 64, 64, 3), np.uint8)
    for (data, crop), image, draws in zip(
        cases, out, uniform(0, "crop", 1, range(len(cases)), CROP_DRAWS), strict=True
    ):
        decode(data, image, crop, draws)
    return out


@pytest.mark.parametrize(("missing", "levels"), [(DECODERS[:1], 2), (DECODERS[1:], 0), (DECODERS, 2)])
def test_pillow_decodes_and_resizes_where_the_fast_libraries_have_no_wheel(tmp_path, missing, levels):
    modules = [name.replace(".", "_") for name in missing]
    script = f"""
import importlib.util, numpy, {__name__} as tests
assert not any(map(importlib.util.find_spec, {modules}))
numpy.save({str(tmp_path / "crops.npy")!r}, tests.crops())
"""
    subprocess.run([python_without(tmp_path / "environment", *missing), "-c", script], cwd=ROOT, check=True)
    assert np.abs(np.load(tmp_path / "crops.npy").astype(int) - crops()).max() <= levels
