"""The stream alone, beside other loaders: python -m benchmarks.loaders [--quick] [ROW...]

SPDL, litdata and DALI live in an environment of their own, which `--install-peers` makes. SPDL also needs FFmpeg's
libraries. A peer that cannot run is left out, with a note.
"""

import argparse
import contextlib
import dataclasses
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil

from benchmarks import peer_loaders, shards
from benchmarks.compare import Row, alternate, publish
from benchmarks.rate import images_per_second
from vitrail.cluster.ray.connect import connect
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.pack.packing import PackOptions, pack
from vitrail.pipeline.sampling.sampler import StreamOptions

BATCH_SIZE = 64
RAY_WARM_UP = 7  # seconds
PEERS = Path(__file__).parents[1] / ".tools" / "peers"
PEER_PACKAGES = ["litdata==0.2.76", "nvidia-dali-cuda120==2.4.0", "spdl==0.8.0"]
PEER_IMPORTS = {
    "dali": "import nvidia.dali",
    "litdata": "import importlib.metadata as m; m.version('litdata')",
    "spdl": "import spdl.io.utils as u; u.get_ffmpeg_versions()",
}
OPTIONS = StreamOptions(readers=peer_loaders.CORES + 1, in_process_seconds=0)

FULL_SIZE = "Full-size photographs to 224 px crops, stream alone"
ROWS = {  # name: work, peer, our contender, theirs, target
    "usual": (FULL_SIZE, "webdataset + DataLoader, usual transforms", "ours", "webdataset_usual", 2.5),
    "webdataset": (FULL_SIZE, "webdataset + DataLoader, Pillow, uint8", "ours", "webdataset", 2.2),
    "own_loop": (
        "Full-size photographs to normalised floats, in a plain loop with `vitrail.pipeline.loader`",
        "webdataset + DataLoader that only crops",
        "own_loop",
        "webdataset_floats",
        1.7,
    ),
    "limit": (FULL_SIZE, "our decoder alone, with nothing read, checked or sent", "ours", "crops_only", None),
    "torchvision": (FULL_SIZE, "webdataset + DataLoader, torchvision v2, uint8", "ours", "webdataset_torchvision", 2.5),
    "ray_stock": (FULL_SIZE, "ray.data.read_webdataset, its own decoder, then a crop", "ours", "ray_stock", 3.3),
    "ray": (FULL_SIZE, "ray.data.read_webdataset, cropping in the decoder", "ours", "ray", 3.3),
    "dali": (FULL_SIZE, "DALI on the CPU", "ours", "dali", 1),
    "litdata": (FULL_SIZE, "litdata", "ours", "litdata", 1),
    "spdl": (FULL_SIZE, "SPDL", "ours", "spdl", 1),
    "packed": ("The same from shards packed with --max-side 256", "our full-size figure", "ours packed", "ours", 2),
    "repeats": ("The same with `repeats: 3`", "our full-size figure", "ours repeated", "ours", 1.6),
    "small": (
        "32 px images, stream alone",
        "webdataset + DataLoader, uint8",
        "ours at 32 px",
        "webdataset at 32 px",
        2,
    ),
}


def install_peers():
    """An environment that sees this one's packages, so that only the peers are downloaded."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", PEERS], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(PEERS)}))
    (packages / "base.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    subprocess.run([PEERS / "bin" / "python", "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)


def can_run(row):
    python = PEERS / "bin" / "python"
    if row not in PEER_IMPORTS:
        return True
    if python.exists() and not subprocess.run([python, "-c", PEER_IMPORTS[row]], capture_output=True).returncode:
        return True
    print(f"Left out {row}, which does not import: see --help.", file=sys.stderr)
    return False


def wait_for_quiet():
    """A loader that has been closed finishes the tasks that it had begun, and they would slow the next one."""
    for _ in range(40):
        if psutil.cpu_percent(0.25) < 20:
            return


class Contenders:
    """Sets up each contender, with its data, when it is asked for."""

    def __init__(self, stack, photos, timing):
        self.stack, self.photos, self.timing = stack, photos, timing
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.indexes = {}

    def index(self, name):
        if name not in self.indexes:
            archive, samples = (shards.CIFAR, 12 * self.photos) if name == "small" else (shards.PHOTOS, self.photos)
            if name == "packed":
                (index,) = pack(str(archive), str(self.folder / "256"), PackOptions(max_side=256)).values()
                archive = index.shard_url(0)
            self.indexes[name] = shards.repeated(shards.images_in(archive), samples, self.folder / name)
        return self.indexes[name]

    def on_ray(self, loader):
        """Closing a stock Ray Dataset kills processes of the pool, so each turn first waits for new ones to start."""

        def measure():
            seconds, warm_up = self.timing
            with contextlib.closing(loader()) as counts:
                rate = images_per_second(counts, seconds, warm_up + RAY_WARM_UP)
            wait_for_quiet()
            return rate

        return measure

    def ours(self, data, resolution=224, repeats=1):
        sampler = shards.training_sampler(self.index(data), BATCH_SIZE, resolution)
        sampler = dataclasses.replace(sampler, crops_per_image=repeats)

        def counts():
            with contextlib.closing(stream(sampler, range(1, 10**9), range(BATCH_SIZE), OPTIONS)) as batches:
                yield from (int(batch.weights.sum()) for batch in batches)

        return self.on_ray(counts)

    def peer(self, name, data="photos", resolution=224):
        folder = self.index(data).home
        if name in ("ray", "ray_stock"):
            return self.on_ray(lambda: peer_loaders.ray_loader(folder, resolution, BATCH_SIZE, name == "ray_stock"))
        python = PEERS / "bin" / "python" if name in PEER_IMPORTS else sys.executable
        command = [python, "-m", "benchmarks.peer_loaders", name, folder, str(resolution), str(BATCH_SIZE)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.stack.enter_context(process)
        process.stdout.readline()  # it is ready, and idle

        def measure():
            print(*self.timing, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        return measure

    def __getitem__(self, name):
        match name:
            case "ours":
                return self.ours("photos")
            case "ours packed":
                return self.ours("packed")
            case "ours repeated":
                return self.ours("photos", repeats=3)
            case "ours at 32 px":
                return self.ours("small", 32)
            case "webdataset at 32 px":
                return self.peer("webdataset", "small", 32)
        return self.peer(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="one short round on little data")
    parser.add_argument("--install-peers", action="store_true", help=f"install {', '.join(PEER_PACKAGES)}, and stop")
    arguments = parser.parse_args()
    if arguments.install_peers:
        return install_peers()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    rows = [ROWS[name] for name in arguments.rows or ROWS if can_run(name)]
    with contextlib.ExitStack() as stack:
        contenders = Contenders(stack, *((1000, (2, 1)) if arguments.quick else (4000, (8, 2.5))))
        os.environ["VITRAIL_CACHE"] = str(contenders.folder / "cache")
        measures = {name: contenders[name] for name in dict.fromkeys(name for row in rows for name in row[2:4])}
        os.sync()  # or the kernel writes the shards out during the first round
        if any(name.startswith(("ours", "ray")) for name in measures):
            stack.enter_context(connect(None, log_file=contenders.folder / "ray.log"))
        rates = alternate(measures, 1 if arguments.quick else 5)
    results = [Row(work, peer, rates[ours], rates[theirs], "images/s", goal) for work, peer, ours, theirs, goal in rows]
    return publish("loaders", results)


if __name__ == "__main__":
    main()
