"""The smallest model of each timm family and each transformers image backbone, with random weights.

Each is saved by its library, then loaded, compared with it, given a new head, trained for a step, saved and exported.
The export itself checks that the library makes our logits of it. A model that its library cannot build and run, or
that is too large, is left out. Sizes are found once, on the meta device, and kept in results/.

python -m benchmarks.every_family [NAME ...] [--seconds 60] [--millions 100]
"""

import argparse
import collections
import contextlib
import gc
import json
import logging
import re
import signal
import tempfile
import time
import warnings

import timm
import torch
import transformers
from transformers.models.auto import modeling_auto as tables

from benchmarks.compare import RESULTS
from tests.jobs.local import alone
from vitrail.cluster.errors import UserError
from vitrail.model.families import cost, retarget
from vitrail.model.families.networks import adapted_tensors, assemble
from vitrail.model.objectives.classify import Classify
from vitrail.model.training.parallel import place
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner
from vitrail.model.weights.card import Card
from vitrail.model.weights.export import export
from vitrail.model.weights.formats.timm_models import untie_state
from vitrail.model.weights.store import open_weights, save_weights

SIDE = 64  # for models that take any size
# They take clips, or are whole detectors, depth estimators or upscalers, or stand for a model of timm's.
NOT_BACKBONES = (
    r"video|timesformer|vivit|detr$|table-transformer|yolos|depth_pro|dpt|glpn|swin2sr|timm_|shieldgemma|cohere2"
)
_SMALL = [
    r"test",
    r"atto",
    r"femto",
    r"pico",
    r"nano",
    r"xxs",
    r"micro",
    r"tiny",
    r"_ti_",
    r"mini",
    r"xs",
    r"small",
    r"128",
    r"_[tsn]\d?(_|$)",
    r"[a-z]0(_|$)",
    r"1[018]",
]


class TooSlow(BaseException):
    pass


@contextlib.contextmanager
def within(seconds):
    """Of this process's CPU time."""

    def stop(*_):
        raise TooSlow

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def rank(name):
    return next((i for i, word in enumerate(_SMALL) if re.search(word, name)), len(_SMALL))


def smallest_of_timm():
    """Counting every architecture takes many minutes, so up to four of a family are counted, going by their names."""
    file = RESULTS / f"smallest-of-timm-{timm.__version__}.json"
    if not file.exists():
        found = {}
        for family in timm.list_modules():
            names = sorted(timm.list_models(module=family), key=rank)[:4]
            with torch.device("meta"):
                found[family] = min((size(timm.create_model(name)), name) for name in names)
        RESULTS.mkdir(exist_ok=True)
        file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def save_timm(name, folder):
    model = timm.create_model(name, num_classes=7).eval()
    settings = model.pretrained_cfg
    side = settings["input_size"][-1]
    if not settings["fixed_input_size"]:
        with contextlib.suppress(Exception):
            model(torch.zeros(1, 3, small := max(SIDE, *settings.get("min_input_size", [0])), small))
            side = small
    untie_state(model)
    timm.models.save_for_hf(model, folder, safe_serialization=True, data_config={"input_size": (3, side, side)})
    return model(images := torch.randn(1, 3, side, side)), images


def transformers_classes():
    names = {
        **tables.MODEL_FOR_BACKBONE_MAPPING_NAMES,
        **tables.MODEL_FOR_IMAGE_MAPPING_NAMES,
        **tables.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        **tables.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    }
    kept = {kind: names[kind] for kind in sorted(names) if not re.search(NOT_BACKBONES, kind)}
    return {kind: name if isinstance(name, str) else name[0] for kind, name in kept.items()}


def shrink(config):
    """transformers names no sizes, so its default is cut to two layers, or one a stage, and a small image."""
    settings = config.to_dict()
    for key in ("num_hidden_layers", "num_self_attends_per_block"):
        if isinstance(settings.get(key), int) and "depths" not in settings:
            settings[key] = 2
            for following in ("out_features", "out_indices", "stage_names", "layer_types"):
                settings.pop(following, None)
    if isinstance(settings.get("depths"), list | tuple):
        settings["depths"] = [1] * len(settings["depths"])
    if "depth_coefficient" in settings:  # EfficientNet's default is B7
        settings |= {"depth_coefficient": 1.0, "width_coefficient": 1.0, "hidden_dim": 1280, "image_size": SIDE}
    if isinstance(patch := settings.get("patch_size"), int) and patch >= 14 and "image_size" in settings:
        settings["image_size"] = 4 * patch
    for key in settings.keys() & {"vision_config", "text_config", "qformer_config"}:
        settings[key] = shrink(getattr(config, key))
    return settings | ({"vocab_size": 100} if "vocab_size" in settings else {})


def save_transformers(name, folder, millions):
    kind = getattr(transformers, name)
    config = kind.config_class.from_dict(shrink(kind.config_class()))
    with torch.device("meta"):
        if size(kind(config)) > millions * 1e6:
            raise MemoryError(f"over {millions} million parameters")
    model = kind(config).eval()
    side = getattr(getattr(config, "vision_config", None) or config, "image_size", None) or 224
    images = torch.randn(1, 3, *([side] * 2 if isinstance(side, int) else side))
    model.save_pretrained(folder)
    with contextlib.suppress(Exception):  # it may want other inputs too, which is for Vitrail to refuse
        output = getattr(model, "vision_model", model)(pixel_values=images)
        return output.get("logits", output.get("pooler_output")), images
    return None, images


def run(folder, expected, images, world):
    weights = open_weights(f"{folder}/in")
    source = weights.card.architecture
    target = retarget(source, resolution=source.resolution, classes=3)
    cost(target)
    if expected is not None:
        with torch.no_grad():
            ours = assemble(source, adapted_tensors(weights, source, False)).eval()(images)
        torch.testing.assert_close(ours, expected.flatten(1), atol=1e-4 * max(1, expected.abs().max().item()), rtol=0)
    replica = place(target, adapted_tensors(weights, target, True), Execution(), world, is_trained=True)
    learner = Learner(replica, Optimization(steps=1, layer_decay=0.9), Classify(), 1)
    assert learner.step(1, images, torch.eye(3)[:1], torch.ones(1)).isfinite().all(), "the loss is not finite"
    save_weights(f"{folder}/tuned", Card(target), replica.whole_tensors())
    export(open_weights(f"{folder}/tuned"), f"{folder}/out")


def outcome(save, world, seconds):
    with tempfile.TemporaryDirectory() as folder:
        try:
            with within(seconds), torch.no_grad():
                torch.manual_seed(0)
                expected, images = save(f"{folder}/in")
        except (Exception, TooSlow) as error:
            return "left out", repr(error)
        try:
            with within(seconds):
                run(folder, expected, images, world)
        except UserError as error:
            return "refused", str(error).replace(folder, "")
        except TooSlow:
            return "too slow", ""
        except Exception as error:
            return "FAILED", repr(error)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="families, or `timm` or `transformers`")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time, for each model")
    parser.add_argument("--millions", type=float, default=100, help="of parameters, at most")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    def of_timm(parameters, name, folder):
        if parameters > given.millions * 1e6:
            raise MemoryError(f"{name} has {parameters / 1e6:.0f} million parameters")
        return save_timm(name, folder)

    cases = {("timm", key): lambda folder, x=x: of_timm(*x, folder) for key, x in smallest_of_timm().items()}
    for key, name in transformers_classes().items():
        cases["transformers", key] = lambda folder, name=name: save_transformers(name, folder, given.millions)
    counts = collections.Counter()
    with alone() as world:
        for (library, family), save in cases.items():
            if not given.names or {library, family, f"{library}/{family}"} & set(given.names):
                started = time.process_time()
                status, why = outcome(save, world, given.seconds)
                counts[library, status] += 1
                seconds, why = time.process_time() - started, " ".join(why.split())[:300]
                print(f"{library}/{family}: {status} in {seconds:.0f} s. {why}", flush=True)
                gc.collect()
    for (library, status), count in sorted(counts.items()):
        print(f"{library}: {count} {status}")


if __name__ == "__main__":
    main()
