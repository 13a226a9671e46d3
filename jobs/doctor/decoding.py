"""How fast each node decodes the job's images, and how fast its workers would take them."""

import importlib.util
import io
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil
from PIL import Image

from vitrail.cluster import storage
from vitrail.cluster.cores import usable_cores
from vitrail.cluster.ray.agents import Machine
from vitrail.jobs.doctor.access import STORAGE_SECONDS
from vitrail.jobs.preflight.asking import failures
from vitrail.jobs.preflight.checks import Check, Finding, by_node, combined, slower, span
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import CROP_DRAWS, BadImage, decode_crops
from vitrail.pipeline.loading.ranges import fetch
from vitrail.pipeline.sampling.sampler import TrainSampler

SLOW_SHARE = 0.6
SAMPLES = 64
ROUNDS, ROUND_SECONDS = 5, 0.1


@dataclass(frozen=True)
class Rate:
    """One node's measured speed of decoding."""

    per_core: float  # images a second
    cores: float  # of the machine that this process may use. Hyperthreads are not counted
    lacks: tuple[str, ...] = ()  # fast libraries that Pillow stands in for


@dataclass(frozen=True)
class Need:
    """The speed of decoding that a stage's workers would need."""

    stage: str
    by_node: dict[str, float]  # images a second that the workers there would take
    elsewhere: bool = False  # the job has `decode_nodes`, which serve all workers together


def measure(sampler: TrainSampler | None) -> Rate:
    """Measure this node's decoding on images of the first batch, or on a made-up photograph if there is no job."""
    with storage.patience(STORAGE_SECONDS):
        images = _first_images(sampler) if sampler else [_photograph()]
    spec = sampler.spec if sampler else one_view(224, Crop("inception"))
    repeats = sampler.crops_per_image if sampler else 1
    views = [view for view in spec.views.values() for _ in range(view.count * repeats)]
    outs = [np.empty((*view.size, 3), np.uint8) for view in views]
    draws = np.random.default_rng(0).random((SAMPLES, len(views), CROP_DRAWS)).tolist()
    cuts = [
        tuple((view.size, view.crop, view_draws) for view, view_draws in zip(views, row, strict=True)) for row in draws
    ]
    rates, done = [], 0
    for _ in range(ROUNDS):
        started, done_before = time.perf_counter(), done
        while (spent := time.perf_counter() - started) < ROUND_SECONDS or done == done_before:
            with suppress(BadImage):  # a job counts these, and `inspect` lists them
                decode_crops(images[done % len(images)], outs, cuts[done % SAMPLES])
            done += 1
        rates.append((done - done_before) * repeats / spent)
    usable = usable_cores()
    lacks = tuple(name for name in ("turbojpeg", "cykooz_resizer") if not importlib.util.find_spec(name))
    return Rate(statistics.median(rates), min(usable, psutil.cpu_count(logical=False) or usable), lacks)


def _first_images(sampler: TrainSampler) -> list[bytes]:
    (owners,), (ids,) = sampler.picks(range(1, 2), range(min(SAMPLES, sampler.batch_size)))
    used = ((sampler.datasets[number].index, ids[owners == number]) for number in np.unique(owners))
    return [bytes(image) for index, wanted in used for _, image in fetch(index, wanted)]


def _photograph() -> bytes:
    """Return a JPEG of ImageNet's usual size: 500 x 375, and about 100 kB."""
    noise = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def cores_of(machine: Machine, rate: Rate) -> float:
    """Return the cores that a node can decode with: its physical ones, but no more than Ray has there."""
    return min(machine.node.resources.get("CPU", 0), rate.cores)


def judge(
    machines: Sequence[Machine], rates: Mapping[str, Rate], errors: Mapping[str, str], need: Need | None
) -> Check:
    """Report the nodes' rates, and warn of any that is below the job's need, lacks a fast library or is slow."""
    findings = failures(errors, "See the data and versions checks.")
    if not rates:
        return combined("decode", findings or [("skipped", "No node that would decode is up.")])
    totals = {
        machine.name: rate.per_core * cores_of(machine, rate)
        for machine in machines
        if (rate := rates.get(machine.name))
    }
    per_core = {name: rate.per_core for name, rate in rates.items()}
    what = f"the images of {need.stage}" if need else "500 x 375 JPEGs to 224 px"
    findings.append(
        ("ok", f"{span(per_core.values())} images/s a core and {span(totals.values())} a node, for {what}.")
    )
    if need:
        findings += _against(need, totals)
    instead = "Pillow decodes instead: slower, and pixels differ by up to two levels. Install it, if it has a wheel."
    lacking = {name: " or ".join(rate.lacks) for name, rate in rates.items() if rate.lacks}
    findings += by_node({name: ("warning", f"with no {lacks}, {instead}") for name, lacks in lacking.items()})
    if slow := slower(per_core, SLOW_SHARE):
        findings += [("warning", f"{name} is slower: {share:.0%} of the others.") for name, share in slow.items()]
        findings.append(("warning", "See what else runs there, and whether its CPUs are throttled."))
    return combined("decode", findings)


def _against(need: Need, totals: Mapping[str, float]) -> list[Finding]:
    wanted = need.by_node
    if need.elsewhere:
        totals, wanted = {"decode_nodes": sum(totals.values())}, {"decode_nodes": sum(wanted.values())}
    short: dict[str, Finding] = {
        name: ("warning", f"decoding gives {total / wanted[name]:.0%} of the {wanted[name]:,.0f} images/s needed.")
        for name, total in totals.items()
        if total < wanted.get(name, 0)
    }
    if short:
        remedy = "Add cores or resources.decode_nodes, pack with --max-side, or set augment.repeats."
        return [*by_node(short), ("warning", remedy)]
    if not any(wanted.values()):
        return [("ok", "No worker's node is up, so the job's need is not known.")]
    return [("ok", f"The job needs about {span(wanted.values())}{' in all' if need.elsewhere else ' a node'}.")]
