"""`curate`'s clustering and search, against exact search and faiss: python -m benchmarks.search CHECK...

real: ViT-Ti's embeddings of 50,000 Fashion-MNIST images, against exact search.
speed: 100,000 and 1M made-up embeddings of width 384, against faiss's IndexIVFFlat (pip install faiss-cpu).

Times are CPU seconds on one thread. Ours include reading the embeddings, both shuffles and storing the result.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.compare import Row, publish
from benchmarks.heap import watched
from tests.jobs import local
from vitrail.cluster import storage
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.curation.pool import Embedded, Pool
from vitrail.jobs.worker.curation.search import Search
from vitrail.jobs.worker.curation.shared_work import EXTENSION, SharedWork, joined, read_batch, write_batches
from vitrail.jobs.worker.parts import part_name
from vitrail.model.curation.vectors import UNIT, quantise
from vitrail.pipeline.sampling.parts import part_size

THRESHOLD, WIDTH = 0.9, 384


def store(folder, vectors):
    """Write parts as `curate` would, with earlier images as the better ones."""
    size = part_size(len(vectors))
    for start in range(0, len(vectors), size):
        part = vectors[start : start + size].numpy()
        rows = {"embedding": part, "quality": len(vectors) - np.arange(start, start + len(part))}
        write_batches(f"{folder}/{part_name(start // size, EXTENSION)}", [rows], storage.OWNER)


def search(folder, samples, count):
    """Return the CPU seconds of the stage's own search. It leaves each image's pairs in `folder`."""
    pool, began = Pool([Embedded(SimpleNamespace(samples=samples), folder)]), time.process_time()
    with local.alone() as world:
        work = SharedWork(WorkerContext(world, None, local.Reporter()), storage.OWNER)
        Search(pool, work, f"{folder}/shuffle", count, with_sketches=False).run(
            f"{folder}/found-{count}", lambda _, pairs: pairs
        )
    return time.process_time() - began


def found(folder, count):
    blocks = range(len(storage.names(f"{folder}/found-{count}")))
    pairs = joined(read_batch(f"{folder}/found-{count}", block) for block in blocks)
    return pairs["worse"] << 32 | pairs["better"]


def exact(vectors, rows, threshold):
    """Return every pair above the threshold of which `rows` has the worse image, and each such image's nearest."""
    every, nearest, columns = [], [], vectors.float().T
    for block in rows.split(250):
        scores = vectors[block].float() @ columns[:, : block.max()]
        scores.masked_fill_(torch.arange(scores.shape[1]) >= block[:, None], 0)
        worse, better = (scores > threshold * UNIT**2).nonzero().T
        best, places = scores.max(1)
        every.append(block[worse] << 32 | better)
        nearest.append((block << 32 | places)[best > threshold * UNIT**2])
    return torch.cat(every).numpy(), torch.cat(nearest).numpy()


def real():
    import timm

    from benchmarks.small_jobs import read_fashion

    network = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", True, num_classes=0, img_size=32).eval()
    images = torch.tensor(read_fashion("train")[0][:50_000])[:, None]
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        padded = (
            torch.nn.functional.pad(each, [2] * 4).expand(-1, 3, -1, -1) / 127.5 - 1 for each in images.split(250)
        )
        vectors = torch.cat([quantise(network(each)) for each in padded])
        store(folder, vectors)
        search(folder, len(vectors), 1)
        search(folder, len(vectors), 32)
        for threshold in (0.99, 0.98, 0.97):
            every, nearest = exact(vectors, torch.arange(len(vectors)), threshold)
            for work, wanted, count in (
                ("Nearest better images", nearest, 1),
                ("All pairs, with 32 neighbours", every, 32),
            ):
                hits = int(np.isin(wanted, found(folder, count)).sum())
                yield Row(f"{work}, above {threshold}", "exact search", hits, len(wanted), "pairs", 0.98)


def made_up(samples):
    """Subjects of uneven sizes with a falling spectrum, as real embeddings have. A fifth are near an earlier image."""
    random, spectrum = torch.Generator().manual_seed(0), torch.arange(1, WIDTH + 1) ** -0.4
    subjects, vectors = torch.randn(2000, WIDTH, generator=random), torch.empty(samples, WIDTH, dtype=torch.int16)
    for block in vectors.split(2**15):
        chosen = (2000 * torch.rand(len(block), generator=random) ** 2).long()
        block[:] = quantise((subjects[chosen] + torch.randn(block.shape, generator=random)) * spectrum)
    for rows in torch.arange(5, samples, 5).split(2**15):
        originals = (rows * torch.rand(len(rows), generator=random)).long() // 5 * 5 + 1
        noise = quantise(torch.randn(len(rows), WIDTH, generator=random) * spectrum)
        vectors[rows] = quantise(vectors[originals] + 0.48 * torch.rand(len(rows), 1, generator=random) * noise)
    return vectors


def faiss_seconds(vectors, nearest, recall):
    """Return the least seconds in which faiss trains, adds and searches at this recall. It searches a part."""
    import faiss

    faiss.omp_set_num_threads(1)
    points, lists = (vectors.float() / UNIT).numpy(), 2 * round(math.sqrt(len(vectors)))
    began, index = time.process_time(), faiss.index_factory(WIDTH, f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(points[:: len(points) // (40 * lists)])
    index.add(points)
    building = time.process_time() - began
    for index.nprobe in range(1, 65):
        worse, better = nearest >> 32, nearest & 0xFFFFFFFF
        from_worse = (index.search(points[worse], 8)[1] == better[:, None]).any(1)
        if (from_worse | (index.search(points[better], 8)[1] == worse[:, None]).any(1)).mean() >= recall:
            break
    began = time.process_time()
    index.search(points[:20_000], 2)
    print(f"faiss: {lists} lists, {index.nprobe} probes, {building:.0f} s to build", file=sys.stderr)
    return building + (time.process_time() - began) * len(points) / 20_000


def speed():
    seconds, heaps = {}, {}
    for samples in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            store(folder, vectors := made_up(samples))
            worker = watched("-m", "benchmarks.search", "--as-worker", folder, samples)
            seconds[samples], heaps[samples] = json.loads(worker.output), worker.heap_mb
            nearest = exact(vectors, torch.arange(0, samples, samples // 1500 // 5 * 5), THRESHOLD)[1]
            hits = int(np.isin(nearest, found(folder, 1)).sum())
            yield Row(
                f"{samples:,}: nearest better images above {THRESHOLD}",
                "exact search",
                hits,
                len(nearest),
                "pairs",
                0.98,
            )
    yield Row("1M: time", "100,000", seconds[10**6], seconds[10**5], "s", 15, False)
    yield Row("1M: a worker's heap", "100,000", heaps[10**6], heaps[10**5], "MB", None, False)
    yield Row(
        "1M: time",
        "faiss at that recall",
        seconds[10**6],
        faiss_seconds(vectors, nearest, hits / len(nearest)),
        "s",
        1,
        False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK")
    parser.add_argument("--as-worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.as_worker:
        print(search(arguments.as_worker[0], int(arguments.as_worker[1]), 1))
    for check in arguments.checks:
        publish(f"search-{check}", list({"real": real, "speed": speed}[check]()))
