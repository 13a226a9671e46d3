"""Speed and memory on a card: the step beside timm's, augmentation, the real loop and each option."""

import collections
import dataclasses
import functools
import gc
import itertools
import math
import pickle
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from benchmarks.compare import Row
from benchmarks.step import OPTIMIZATION, our_step, race, seconds_each, timm_step
from tests.conftest import REAL_DATA
from tests.jobs.local import Reporter
from tests.pipeline.pictures import batch_of, image_files, saved, scene
from vitrail.cluster.cores import usable_cores
from vitrail.jobs.output.journal import history
from vitrail.jobs.task import Cadence, Task, Training
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.meter import peak_flops
from vitrail.jobs.worker.run import run_task
from vitrail.model.cost import inference_cost
from vitrail.model.families import describe
from vitrail.model.families.architecture import Architecture
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.replay import WARM_UP
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.pack.writer import write_shards
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.transforms.augment import augment
from vitrail.pipeline.transforms.settings import Augmentation, RandAugment

AUGMENTATION = Augmentation(flip=True, randaugment=RandAugment(2, 10), mixup=0.2)
OPTIONS = {"bf16_residual": "ddp", "bf16_gather": "fsdp", "cuda_graphs": "ddp"}  # each with a strategy that it suits
FEW = 16  # a GPU's images when 256 share a batch of 4,096
DECODERS = max(1, min(24, usable_cores() - 2))


@dataclasses.dataclass(frozen=True)
class Case:
    architecture: Architecture
    count: int  # images in a step
    mfu: float | None  # the target
    calls: int = 10  # steps in one timing


def case_for(model, device):
    """Return a step that fills a good part of the card, or on a CPU a miniature."""
    if device.type != "cuda":
        return Case(describe(model, resolution=32, depth=2, width=64, heads=2, mlp=128), 8, None, calls=1)
    count, mfu = {"ViT-B/16": (256, 0.45), "ViT-L/16": (128, 0.50)}[model]
    parts = math.ceil(75 * 2**30 / torch.cuda.get_device_properties(device).total_memory)  # 1 on an 80 GB card
    return Case(describe(model), max(8, count // parts // 8 * 8), mfu)


def warmed_up(make, case, world, compiled):
    """A step that is ready to be timed, and the GiB that it takes at its peak (None on a CPU)."""
    on_gpu = world.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    step = make(case.architecture, case.count, world, compiled)
    seconds_each(step, WARM_UP + 2 if on_gpu else 1, world.device)
    return step, (torch.cuda.max_memory_allocated() - before) / 2**30 if on_gpu else None


def start_afresh():
    torch.compiler.reset()  # or timm's next network would be compiled for shapes that vary
    gc.collect()
    torch.cuda.empty_cache()


def our_rate(case, world):
    """Return the images a second of our step, compiled on a GPU."""
    step, _ = warmed_up(our_step, case, world, compiled=world.device.type == "cuda")
    return race({"ours": step}, case.count, case.calls, 3, world.device)["ours"]


def step_rows(case, world, compiled):
    """Return our step's speed beside timm's and the card's peak, and its memory."""
    start_afresh()
    makers = {"ours": our_step, "timm": timm_step}
    steps, memory = {}, {}
    for name, make in makers.items():
        steps[name], memory[name] = warmed_up(make, case, world, compiled)
    rates = race(steps, case.count, case.calls, 3, world.device)
    work = f"{case.architecture.name}, {case.count} images, {'compiled' if compiled else 'eager'}"
    rows = [Row(work, "timm, likewise", rates["ours"], rates["timm"], "images/s", 1.15 if compiled else None)]
    if peak := peak_flops(world.device):
        ceiling = peak / (6 * inference_cost(case.architecture).macs)
        peer, target = "the card's peak, on the work really done", case.mfu if compiled else None
        rows.append(Row(f"{work}: MFU", peer, rates["ours"], ceiling, "images/s", target))
    if memory["ours"]:
        rows.append(Row(f"{work}: peak memory", "timm, likewise", *memory.values(), "GiB", None, False))
    return rows


def option_rows(key, case, world):
    """Yield the step with an option and without. Each is alone on the card, since placing one resets the compiler."""
    on_gpu, parallel = world.device.type == "cuda", OPTIONS[key]

    def measured(count, **options):
        start_afresh()
        make = functools.partial(our_step, precision="bf16", parallel=parallel, **options)
        step, memory = warmed_up(make, dataclasses.replace(case, count=count), world, on_gpu)
        return world.size * race({"ours": step}, count, case.calls, 3, world.device)["ours"], memory

    for count in sorted({case.count, min(FEW, case.count)}, reverse=True):
        (rate, memory), (plain_rate, plain_memory) = measured(count, **{key: True}), measured(count)
        work = f"{case.architecture.name}, {world.size} x {count} images, {parallel}, `{key}`"
        yield Row(work, "without it", rate, plain_rate, "images/s", None)
        if on_gpu:
            yield Row(f"{work}: peak memory", "without it", memory, plain_memory, "GiB", None, False)


def option_rows_on(cards, key, case, kind="cuda"):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_option_worker, (cards, key, case, kind, folder), nprocs=cards)
        return pickle.loads(Path(folder, "rows").read_bytes())


def _option_worker(rank, cards, key, case, kind, folder):
    device = torch.device(kind, rank if kind == "cuda" else None)
    world = Distributed.join(dist.FileStore(f"{folder}/store", cards), rank, cards, device)
    rows = list(option_rows(key, case, world))
    if world.is_main:
        Path(folder, "rows").write_bytes(pickle.dumps(rows))
    start_afresh()  # NCCL is not destroyed while a graph holds its operations
    world.all_reduce([0])
    dist.destroy_process_group()


def augmentation_row(case, device, step_rate):
    batch, steps = batch_of(case.count, case.architecture.resolution), itertools.count(1)
    pixels = send(batch.images, device)

    def run():
        augment(dataclasses.replace(batch, step=next(steps)), pixels, AUGMENTATION, case.architecture.classes)

    seconds_each(run, case.calls, device)
    ours, step = 1000 * seconds_each(run, 3 * case.calls, device), 1000 * case.count / step_rate
    return Row("RandAugment and mixup", f"a step of {case.architecture.name}", ours, step, "ms", 0.03, False)


def jpegs():
    """Real photographs if they are at hand; else made-up ones of ImageNet's usual size and weight."""
    if (shard := REAL_DATA / "imagenet-photos.tar").exists():
        return "photographs", image_files(shard)
    grain = np.random.default_rng(0).normal(0, 10, (375, 500, 3))
    images = ((np.asarray(scene(500, 375, seed)) + grain).clip(0, 255).astype(np.uint8) for seed in range(100))
    return "made-up JPEGs", [saved(Image.fromarray(image), quality=92, subsampling=0) for image in images]


def read_in_threads(sampler, steps, slots):
    """Stands in for the Ray stream: one thread decodes far fewer images than a GPU takes."""

    def one(step):
        (batch,) = read(sampler, range(step, step + 1), slots)
        return batch

    with ThreadPoolExecutor(DECODERS) as pool:
        coming = collections.deque()
        for step in steps:
            coming.append(pool.submit(one, step))
            if len(coming) > DECODERS + 2:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def jpeg_dataset(folder, count, classes):
    """Return what kind of images it has, and a dataset of so many in the folder."""
    kind, files = jpegs()
    samples = ((f"{i:06d}", files[i % len(files)], "jpg", i % classes) for i in range(count))
    return kind, Dataset("train", write_shards(samples, f"{folder}/shards"))


def loop_rows(case, world, step_rate):
    start_afresh()
    architecture, steps = case.architecture, 24 * case.calls
    with tempfile.TemporaryDirectory() as folder:
        kind, dataset = jpeg_dataset(folder, 4 * case.count, architecture.classes)
        sampler = TrainSampler(
            (dataset,), (1,), case.count, 0, one_view(architecture.resolution, Crop("inception"), AUGMENTATION)
        )
        optimization = dataclasses.replace(OPTIMIZATION, steps=steps)
        training = Training(sampler, optimization, Cadence(log_every=2 * case.calls))
        task = Task(f"{folder}/run", Card(architecture), training=training, steps=steps)
        run_task(task, WorkerContext(world, read_in_threads, Reporter()))
        logged = history(task.folder)
    # The first windows hold the compilation, and live on what was decoded meanwhile; the last decodes nothing.
    speed, wait = (list(logged[f"speed/{name}"].values())[3:-1] for name in ("images_per_second", "data_wait"))
    work = f"{architecture.name}, the real loop on {kind}, {DECODERS} decoding threads"
    return [
        Row(work, "our step on a fixed batch", statistics.harmonic_mean(speed), step_rate, "images/s", None),
        Row(f"{work}: data wait", "all of the time", 100 * statistics.mean(wait), 100, "%", 0.02, False),
    ]
