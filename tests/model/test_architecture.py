import subprocess
import sys

import pytest

from tests.model.miniatures import classifying
from vitrail.errors import UserError
from vitrail.model.cost import published_flops
from vitrail.model.families import describe, retarget, sizes
from vitrail.model.families.architecture import Architecture

# name: parameters at 224 px with 1,000 classes, GMACs, and the paper's epochs and exaFLOPs on 303M images
PAPER = {
    "ViT-B/32": (88_224_232, 4.41, 7, 55),
    "ViT-B/16": (86_567_656, 17.56, 7, 224),
    "ViT-L/32": (306_535_400, 15.38, 7, 196),
    "ViT-L/16": (304_326_632, 61.55, 7, 783),
    "ViT-H/14": (632_045_800, 167.3, 14, 4262),
    "R50x1": (25_549_352, 4.09, 7, 50),
    "R50x2": (97_988_712, 16.12, 7, 199),
    "R101x1": (44_541_480, 7.80, 7, 96),
    "R152x2": (236_335_208, 45.81, 7, 563),
    "R200x3": (568_633_000, 134.35, 14, 3306),
    "R152x4": (936_533_224, 182.78, None, None),
    "R50+ViT-B/32": (110_945_832, 8.46, 7, 106),
    "R50+ViT-B/16": (98_659_112, 21.54, 7, 274),
    "R50+ViT-L/32": (328_994_856, 19.41, 7, 246),
}


@pytest.mark.parametrize("name", PAPER)
def test_sizes_are_the_papers(name):
    parameters, gmacs, epochs, exaflops = PAPER[name]
    flops = published_flops(classifying(describe(name)))
    assert sizes(describe(name)).parameters == parameters
    assert flops / 6e9 == pytest.approx(gmacs, abs=0.006)
    if epochs:
        assert flops * 303e6 * epochs / 1e18 == pytest.approx(exaflops, rel=0.05)


def test_names_ignore_case():
    assert describe("vit-b/16") == describe("ViT-B/16")
    assert describe("r50+vit-ti/16").name == "R50+ViT-Ti/16"
    assert describe("R50X2").name == "R50x2"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ViT-B16", {}, "Did you mean `ViT-B/16`"),
        ("resnet50x1", {}, "Did you mean `R50x1`"),
        ("ViT-B/0", {}, "Unknown model"),
        (None, {}, "needs a name"),
        ("ViT-B/16", {"resolution": 100}, "patch size 16 does not divide the resolution 100. Use resolution 96 or 112"),
        ("ViT-B/16", {"width": 64}, "12 heads do not divide the width 64"),
        ("ViT-B/16", {"depth": 0}, "`depth` must be a positive"),
        ("ViT-B/16", {"depth": 10**9}, "the limit is 1,000"),
        ("ViT-B/16", {"pool": "max"}, "token or mean"),
        ("ViT-B/16", {"dropout": 1}, "below 1"),
        ("ViT-B/16", {"args": {"a": 1}}, "no setting `args`"),
        ("R50x1", {"width": 64}, "no setting `width`. It has: stages, stem_width"),
        ("R50x1", {"stages": []}, "at least one stage"),
        ("R50+ViT-B/14", {}, "must be a multiple of 4"),
        ("R50+ViT-B/16", {"stages": [1, 1, 1, 1]}, "must be a multiple of 32"),
        (None, {"factory": "nets.py"}, "must look like my_package.nets:build"),
        (None, {"factory": "nets:build", "dropout": 0.1}, "under `args`"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(UserError, match=message):
        describe(name, **settings)


def test_a_stored_architecture_keeps_its_meaning():
    stored = {"name": "R50x1", "family": "resnet", "classes": 1000, "resolution": 224, "stages": [3, 4, 6, 3]}
    stored["stem_width"] = 64
    assert describe("R50x1").to_dict() == stored
    assert Architecture.from_dict(stored) == describe("R50x1")
    a = Architecture.from_dict(describe("R50+ViT-B/16").to_dict())
    assert (a.gelu, a.layer_norm_eps, a.position_resize) == ("exact", 1e-6, "bilinear")
    assert (a.group_norm_eps, a.variance_eps, a.deviation_eps) == (1e-5, 1e-8, 0)
    with pytest.raises(UserError, match=r"registers\. Upgrade"):
        Architecture.from_dict({**stored, "registers": 4})


def test_a_new_head_replaces_the_whole_old_one():
    source = describe("ViT-B/16", classes=21843, pre_logits=True, head_bias=-10)
    assert retarget(source, resolution=384, classes=10) == describe("ViT-B/16", classes=10, resolution=384)
    kept = retarget(source, resolution=384, classes=None)
    assert (kept.classes, kept.pre_logits, kept.grid) == (21843, True, (24, 24))


def test_planning_needs_no_torch():
    code = "import sys, vitrail.model.families, vitrail.model.weights.store; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
