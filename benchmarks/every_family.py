"""A small model of each of timm's families and of each of transformers' image backbones, with random weights.

Each is saved by its library, with the library's own preprocessing. It passes if
  - a picture gives the library's pixels through our decoder, and those pixels give the library's outputs;
  - it takes a new head and a training step, and its library reads the result back with our logits;
  - onnxruntime gives our outputs from its ONNX export, at two batch sizes.

Each family runs in a process of its own, and its result is appended to results/every-family.jsonl at once. So a crash
or a hang costs one family, and the same command carries on where it stopped.

OMP_NUM_THREADS=1 python -m benchmarks.every_family [NAME ...] [--again] [--summary] [--seconds 400]
"""

import argparse
import collections
import contextlib
import gc
import inspect
import io
import json
import logging
import multiprocessing
import re
import resource
import signal
import tempfile
import time
import warnings

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from transformers.models.auto import image_processing_auto
from transformers.models.auto import modeling_auto as tables

from benchmarks.compare import RESULTS
from tests.jobs.local import alone
from vitrail.errors import UserError
from vitrail.model.families import retarget, sizes
from vitrail.model.families.networks import assemble
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner
from vitrail.model.weights.card import Card
from vitrail.model.weights.export import export
from vitrail.model.weights.formats.timm_models import untie_state
from vitrail.model.weights.prediction import normalised
from vitrail.model.weights.store import open_weights, save_weights
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import decode

RESULT_FILE = RESULTS / "every-family.jsonl"
SIDE = 96  # for timm's models that take any size
# They take clips, or are whole detectors, depth estimators or upscalers, or stand for a model of timm's.
NOT_BACKBONES = (
    r"video|timesformer|vivit|detr$|table-transformer|yolos|depth_pro|dpt|glpn|swin2sr|timm_|shieldgemma|cohere2"
)
SMALL_WORDS = ["test", "atto", "femto", "pico", "nano", "xxs", "micro", "tiny", "_ti_", "mini", "xs", "small", "128"]
SMALL_WORDS += [r"_[tsn]\d?(_|$)", r"[a-z]0(_|$)", "1[018]"]
# Two blocks a stage keep both kinds where kinds alternate, as Swin's windows do.
SHALLOW = {"depth": [2, (2, 2, 2), (2, 2, 2, 2)], "depths": [(2, 2, 2, 2), (2, 2, 2)], "layers": [(2, 2, 2, 2)]}
SHALLOW |= {"num_blocks": [2], "num_layers": [2]}
NARROW = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128, "num_key_value_heads": 2}

COLOURS = np.random.default_rng(0).integers(0, 256, (5, 8, 3), np.uint8)
PICTURE = Image.fromarray(COLOURS).resize((500, 333), Image.Resampling.BICUBIC)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def smallest_of_family(family):
    """Return the first architecture under 30 million parameters, or the smallest, of the four that sound smallest."""

    def rank(name):
        return next((i for i, word in enumerate(SMALL_WORDS) if re.search(word, name)), len(SMALL_WORDS))

    found = []
    for name in sorted(timm.list_models(module=family), key=rank)[:4]:
        with torch.device("meta"):
            model = timm.create_model(name)
        found.append((size(model), name, type(model)))
        if size(model) < 30e6:
            break
    return min(found)


def shallow_timm_model(family):
    """Return the family's smallest model, cut to two blocks a stage where timm has an argument for that."""
    parameters, name, kind = smallest_of_family(family)
    for key in sorted(SHALLOW.keys() & inspect.signature(kind).parameters.keys()):
        for value in SHALLOW[key]:
            with contextlib.suppress(Exception):
                model = timm.create_model(name, num_classes=7, **{key: value}).eval()
                model(torch.zeros(1, *model.pretrained_cfg["input_size"]))
                if size(model) < parameters:
                    return model
    return timm.create_model(name, num_classes=7).eval()


def save_timm(family, folder):
    """Save a model, and return its name, timm's pixels of the picture and timm's logits."""
    model = shallow_timm_model(family)
    settings = model.pretrained_cfg
    input_size = settings["input_size"]
    if not settings["fixed_input_size"]:
        with contextlib.suppress(Exception):
            model(torch.zeros(1, 3, side := max(SIDE, *settings.get("min_input_size", [0])), side))
            input_size = 3, side, side
    untie_state(model)
    timm.models.save_for_hf(model, folder, safe_serialization=True, data_config={"input_size": input_size})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model, {"input_size": input_size}))
    pixels = transform(PICTURE)[None]
    return settings["architecture"], pixels, model(pixels)


def transformers_classes():
    names = {
        **tables.MODEL_FOR_BACKBONE_MAPPING_NAMES,
        **tables.MODEL_FOR_IMAGE_MAPPING_NAMES,
        **tables.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        **tables.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    }
    kept = {kind: names[kind] for kind in sorted(names) if not re.search(NOT_BACKBONES, kind)}
    return {kind: name if isinstance(name, str) else name[0] for kind, name in kept.items()}


def shrink(config, side, narrow):
    """transformers names no sizes, so its default is cut to two layers, or one a stage, at the processor's size."""
    settings = config.to_dict()
    for key in ("num_hidden_layers", "num_self_attends_per_block"):
        if isinstance(settings.get(key), int) and "depths" not in settings:
            settings[key] = 2
            for following in ("out_features", "out_indices", "stage_names", "layer_types"):
                settings.pop(following, None)
    if narrow and all(isinstance(settings.get(key), int) for key in ("hidden_size", "num_attention_heads")):
        settings |= {key: value for key, value in NARROW.items() if settings.get(key)}
    if isinstance(settings.get("depths"), list | tuple):
        settings["depths"] = [1] * len(settings["depths"])
    if "depth_coefficient" in settings:  # EfficientNet's default is B7
        settings |= {"depth_coefficient": 1.0, "width_coefficient": 1.0, "hidden_dim": 1280}
    if side and isinstance(settings.get("image_size"), int):
        settings["image_size"] = side
    for key in settings.keys() & {"vision_config", "text_config", "qformer_config"}:
        settings[key] = shrink(getattr(config, key), side, narrow)
    return settings | ({"vocab_size": 100} if "vocab_size" in settings else {})


def default_processor(config):
    """Return the processor that transformers gives this model or the one whose tower it is, else a common one."""
    kind = config.model_type
    for name in (kind, re.sub(r"_vision(_model)?$", "", kind)):
        if classes := image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(name):
            return getattr(transformers, classes.get("torchvision") or classes["pil"])()
    side = getattr(getattr(config, "vision_config", None) or config, "image_size", None)
    side = side if isinstance(side, int) else 224
    return transformers.BitImageProcessor(size={"shortest_edge": side}, crop_size=side)


def save_transformers(name, folder):
    """Save a model and its processor, and return their names, the picture's pixels and the model's outputs."""
    kind = getattr(transformers, name)
    processor = default_processor(kind.config_class())
    pixels = processor(PICTURE, return_tensors="pt")["pixel_values"]
    is_square = pixels.ndim == 4 and pixels.shape[2] == pixels.shape[3]
    expected = None
    for narrow in (True, False):  # some models' other sizes depend on their width
        settings = shrink(kind.config_class(), is_square and pixels.shape[3], narrow)
        with contextlib.suppress(Exception):  # it may want other inputs too, which is for Vitrail to refuse
            model = kind(kind.config_class.from_dict(settings)).eval()
            output = getattr(model, "vision_model", model)(pixel_values=pixels)
            expected = output.get("logits", output.get("pooler_output"))
            break
    else:
        model = kind(kind.config_class.from_dict(shrink(kind.config_class(), None, narrow=True)))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"{name} with {type(processor).__name__}", pixels, expected


def assert_close(found, expected, what):
    tolerance = 1e-3 * expected.abs().max().item() + 1e-6
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, msg=lambda reason: f"{what}: {reason}")


@torch.no_grad()
def check_reading(weights, pixels, expected):
    """Compare our pixels and outputs with the library's. Return our network, and the picture as it decodes."""
    card, a = weights.card, weights.card.architecture
    PICTURE.save(file := io.BytesIO(), "PNG")
    decoded = np.empty((1, a.resolution, a.resolution, 3), np.uint8)
    decode(file.getvalue(), decoded[0], Crop(*card.cropping))
    pixels = pixels.flip(1) if a.blue_first else pixels
    distance = ((normalised(card, decoded) - pixels).abs().mean() / pixels.std()).item()
    assert distance < 0.08, f"pixels: {distance:.3f} deviations apart"  # a crop that is a pixel off makes up to 0.07
    network = assemble(a, weights.adapted_to(a, False)).eval()
    if expected is not None:
        assert_close(network(pixels), expected.flatten(1), "outputs")
    return network, decoded


def check_training(weights, images, folder):
    source = weights.card.architecture
    target = retarget(source, resolution=source.resolution, classes=3)
    sizes(target)
    with alone() as world:
        replica = load_replica(target, weights.adapted_to(target, True), Execution(), world, is_trained=True)
        learner = Learner(replica, Optimization(steps=1, layer_decay=0.9), ClassificationLoss(), 1)
        assert (
            learner.step(1, {"image": images, "targets": torch.eye(3)[:1], "weights": torch.ones(1)}).isfinite().all()
        ), "the loss is not finite"
        save_weights(f"{folder}/tuned", Card(target), replica.whole_tensors())
    try:
        export(open_weights(f"{folder}/tuned"), f"{folder}/out")
    except UserError as error:
        if "has no classifier" not in str(error):
            raise
        export(open_weights(f"{folder}/tuned"), f"{folder}/out", backbone_only=True)


@torch.no_grad()
def check_onnx(weights, network, decoded, folder):
    import onnxruntime  # it starts threads, so it must not be imported before the fork

    export(weights, f"{folder}/onnx", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options)
    three = np.concatenate([decoded, 255 - decoded, decoded // 2])
    features, logits = network.outputs(normalised(weights.card, three))
    expected = {"features": features, "logits": logits}
    for count in (1, 3):
        found = session.run(None, {"images": three[:count].transpose(0, 3, 1, 2).astype(np.float32) / 255})
        for output, values in zip(session.get_outputs(), found, strict=True):
            assert_close(torch.from_numpy(values), expected[output.name][:count], f"ONNX {output.name}")


def try_family(library, family, folder, report):
    """Report the model and each step as it begins, and then the status."""
    torch.manual_seed(0)
    report(step="building", status="library failed")
    with torch.no_grad():
        if library == "timm":
            model, pixels, expected = save_timm(family, f"{folder}/in")
        else:
            model, pixels, expected = save_transformers(transformers_classes()[family], f"{folder}/in")
    report(step="reading", status="FAILED", model=model)
    weights = open_weights(f"{folder}/in")
    network, decoded = check_reading(weights, pixels, expected)
    report(step="training")
    check_training(weights, normalised(weights.card, decoded), folder)
    report(step="onnx")
    check_onnx(weights, network, decoded, folder)
    report(step="", status="passed")


def in_child(library, family, folder, seconds, pipe):
    def report(**facts):
        pipe.send(facts | {"seconds": round(time.process_time())})

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
    try:
        try_family(library, family, folder, report)
    except UserError as error:
        report(status="refused", why=str(error).replace(folder, ""))
    except Exception as error:
        report(why=repr(error))


def outcome(library, family, seconds):
    context, result = multiprocessing.get_context("fork"), {"name": f"{library}/{family}", "why": ""}
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=in_child, args=(library, family, folder, seconds, sender))
        child.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while True:
                result |= receiver.recv()
        child.join()
    if child.exitcode == -signal.SIGXCPU:
        result |= {"status": "too slow", "seconds": seconds}
    elif child.exitcode:
        result |= {"status": "FAILED", "why": f"its process ended with status {child.exitcode}"}
    return result | {"why": " ".join(result["why"].split())[:400]}


def warm_up():
    """Pay once, before the forks, for the imports that every family needs."""
    _ = transformers.ImageClassificationPipeline, transformers.ViTModel, transformers.ViTImageProcessor
    with torch.device("meta"):
        timm.create_model("test_vit")
    free_batch = ({0: torch.export.Dim("n")},)
    torch.onnx.export(torch.nn.Linear(2, 2).eval(), (torch.zeros(2, 2),), dynamic_shapes=free_batch, verbose=False)
    gc.freeze()  # or each child's collector would walk, and so copy, all of that


def stored_results():
    lines = RESULT_FILE.read_text("utf-8").splitlines() if RESULT_FILE.exists() else []
    return {result["name"]: result for result in map(json.loads, lines)}


def show(result):
    step = f" at {result['step']}" if result["step"] else ""
    print(f"{result['name']}: {result['status']}{step} in {result['seconds']} s. {result['why']}", flush=True)


def summarise(cases):
    results = stored_results()
    counts = collections.Counter()
    for library, family in cases:
        result = results.get(f"{library}/{family}")
        counts[library, result["status"] if result else "not tried yet"] += 1
        if result and result["status"] != "passed":
            show(result)
    for (library, status), count in sorted(counts.items()):
        print(f"{library}: {count} {status}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="families, or `timm` or `transformers`")
    parser.add_argument("--again", action="store_true", help="also try those again that did not pass")
    parser.add_argument("--summary", action="store_true", help="try none, and sum up the results so far")
    parser.add_argument("--seconds", type=int, default=400, help="of CPU time, for each family")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    cases = [("transformers", family) for family in transformers_classes()]
    cases += [("timm", family) for family in timm.list_modules()]
    cases = [case for case in cases if not given.names or {*case, "/".join(case)} & set(given.names)]
    if not given.summary:
        RESULTS.mkdir(exist_ok=True)
        warm_up()
        for library, family in cases:
            before = stored_results().get(f"{library}/{family}")
            if not before or (given.again and before["status"] != "passed"):
                show(result := outcome(library, family, given.seconds))
                with RESULT_FILE.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(result) + "\n")
        print()
    summarise(cases)


if __name__ == "__main__":
    main()
