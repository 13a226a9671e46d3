"""The scaling model's arithmetic, and the guide that is written from it. Neither says how near it is to a GPU."""

import dataclasses
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.jobs.samples import digits_job, save, trial_of
from vitrail.errors import UserError
from vitrail.jobs.commands.main import app
from vitrail.jobs.planning import scaling
from vitrail.jobs.planning.scaling import Hardware
from vitrail.jobs.settings.job import Resources
from vitrail.pipeline.dataset import Dataset

GUIDE = (Path(__file__).parents[2] / "docs/sizing.md").read_text()
ORIGINAL, SHRUNK = 110_000, 25_000  # bytes an image


@dataclasses.dataclass(frozen=True)
class Described:
    """All that the model asks of an index."""

    mean_bytes: float
    home: str
    samples: int = 14_200_000
    class_sorted: bool = False

    @property
    def manifest(self):
        return {"check": ""}

    def shard_url(self, _):
        return f"{self.home}/0.tar"

    shard_count = 1

    def shard_size(self, _):
        return self.samples * self.mean_bytes


@pytest.fixture
def task(digits, tmp_path):
    def made(batch_size, stored=ORIGINAL, home="/data", model="ViT-B/16", resolution=224, **keys):
        job = digits_job(digits, tmp_path, model=model, resolution=resolution, batch_size=batch_size, **keys)
        plain = trial_of(job).task
        sampler = dataclasses.replace(plain.training.sampler, datasets=(Dataset("train", Described(stored, home)),))
        return dataclasses.replace(plain, training=dataclasses.replace(plain.training, sampler=sampler))

    return made


def estimate(task, workers, resources=None, **hardware):
    return scaling.estimate(task, workers, resources or Resources(), Hardware(**hardware))


@pytest.mark.parametrize(
    ("stored", "resolution", "on_two_cores"), [(103_859, 224, 465), (16_784, 224, 1_196), (1_049, 32, 10_139)]
)
def test_decoding_is_fitted_to_the_measured_stream(task, stored, resolution, on_two_cores):
    sampler = task(8, stored, resolution=resolution).training.sampler
    assert 2 / scaling.decode_seconds(sampler) == pytest.approx(on_two_cores, rel=0.02)


@pytest.mark.parametrize(
    ("bound", "batch_size", "workers", "home", "hardware"),
    [
        ("gpu", 1024, 8, "/data", {}),
        ("decoding", 1024, 8, "/data", {"cores_per_gpu": 11}),
        ("storage", 1024, 8, "/data", {"storage_gb_s": 1}),
        ("storage", 8192, 64, "s3://data", {}),
        ("network", 8192, 64, "/data", {"network_gb_s": 5}),
        ("host", 4096, 256, "/data", {}),
    ],
)
def test_each_part_can_be_the_bound(task, bound, batch_size, workers, home, hardware):
    found = estimate(task(batch_size, home=home), workers, **hardware)
    assert found.bound == bound and found.images_per_second == min(found.ceilings.values())
    assert found.seconds == pytest.approx(12 * batch_size / found.images_per_second)


def test_the_cores_that_it_asks_for_are_just_enough(task):
    cores = estimate(task(1024), 8).decode_cores / 8 + 1
    assert [estimate(task(1024), 8, cores_per_gpu=cores + n).bound for n in (-0.1, 0.1)] == ["decoding", "gpu"]
    assert estimate(task(1024), 8, Resources(readers=4)).bound == "decoding"
    assert estimate(task(1024), 8, Resources(decode_nodes={"role": "decode"}), cores_per_gpu=2).bound == "gpu"


@pytest.mark.parametrize(
    ("keys", "part", "least", "most"),
    [
        ({"activation_checkpointing": True}, "gpu", 0.74, 0.78),
        ({"patch_dropout": 0.5}, "gpu", 1.8, 2.1),
        ({"bf16_residual": True}, "gpu", 1.02, 1.2),
        ({"precision": "fp32"}, "gpu", 0.1, 0.2),
        ({"micro_batch_size": 32}, "host", 0.25, 0.35),
        ({"cuda_graphs": True}, "host", 9.9, 10.1),
        ({"parallel": "fsdp"}, "host", 0.2, 0.25),
        ({"augment": {"randaugment": {"ops": 2, "magnitude": 10}}}, "host", 0.8, 0.85),
        ({"augment": {"repeats": 2}}, "storage", 2, 2),
    ],
)
def test_what_a_key_does_to_a_ceiling(task, keys, part, least, most):
    assert least <= estimate(task(1024, **keys), 8).ceilings[part] / estimate(task(1024), 8).ceilings[part] <= most


def test_a_frozen_backbone_only_goes_forward_and_sends_only_its_head(task):
    whole = task(1024)
    settings = dataclasses.replace(whole.training.optimization, freeze_backbone=True)
    frozen = dataclasses.replace(whole, training=dataclasses.replace(whole.training, optimization=settings))
    assert estimate(frozen, 8).ceilings["gpu"] == pytest.approx(3 * estimate(whole, 8).ceilings["gpu"], rel=0.05)
    assert scaling.traffic(frozen, 2, 1, 1) == (0, 4 * 769 * 10)


def test_bytes_sent_for_each_byte_of_weights(task):
    def sent(shards, passes=1, **keys):
        made = task(4096, **keys)
        return [each / (4 * made.work.trained.parameters) for each in scaling.traffic(made, 256, shards, passes)]

    assert sent(1) == sent(1, passes=4) == pytest.approx([0, 2 * 255 / 256])
    assert sent(256, passes=2) == pytest.approx([2 * 3 * 255 / 256, 0])
    assert sent(8, parallel="hsdp", bf16_gather=True) == pytest.approx([2 * 7 / 8, 2 / 8 * 31 / 32])


def test_later_epochs_come_from_the_nodes_disks_if_the_shards_fit(task):
    epoch = -(-Described.samples // 8192)
    remote, local = (task(8192, home=home, steps=90 * epoch) for home in ("s3://data", "/data"))
    found, on_disk = estimate(remote, 64), estimate(local, 64)
    later = found.later_epochs
    assert (found.bound, later.bound, later.images_per_second) == ("storage", "gpu", on_disk.images_per_second)
    fetching = Described.samples * ORIGINAL / (8 * 0.3e9)
    assert (later.from_step - 1) * 8192 / found.images_per_second == pytest.approx(fetching, rel=0.01)
    assert found.seconds == pytest.approx(fetching + on_disk.seconds * (1 - later.from_step / (90 * epoch)), rel=0.01)
    assert on_disk.later_epochs is None and estimate(remote, 64, cache_gb=1000).later_epochs is None
    assert estimate(task(8192, home="s3://data", steps=4 * epoch), 64).later_epochs is None  # a node reads only half


@pytest.mark.parametrize("given", ["tflop=1", "tflops", "tflops=0", "tflops=nan", "tflops=1e400", "gpus_per_node=1.5"])
def test_a_bad_assumption_is_refused(given):
    with pytest.raises(UserError, match="--assume"):
        Hardware().assuming([given])


def test_plan_gives_the_estimate_and_what_it_assumes(digits, tmp_path):
    job = str(save(digits_job(digits, tmp_path / "out"), tmp_path / "job.yaml"))
    plan = json.loads(CliRunner().invoke(app, ["plan", job, "--json", "--assume", "block_ms=180"]).stdout)
    stage = plan["stages"]["pre"]
    assert plan["assumed"]["block_ms"] == 180 and stage["estimate"]["bound"] == "host"
    assert stage["estimate"]["images_per_second"] == pytest.approx(32 / 0.6)
    assert stage["requests_per_second"] == pytest.approx(stage["requests_per_step"] / 0.6)
    text = CliRunner().invoke(app, ["plan", job, "workers=3", "--assume", "gpus_per_node=2"]).stdout
    assert "Speed is an estimate" in text and "gpus_per_node=2" in text


def rounded(number):
    return f"{float(f'{number:.2g}'):,g}" if number < 1e5 else f"{float(f'{number:.2g}'):,.0f}"


def guide_rows(task):
    def row(title, cell):
        return f"| {title} | {' | '.join(map(cell, (8, 64, 256)))} |"

    def speed(title, batch_size=None, stored=SHRUNK, home="/data", resources=None, hardware=None, **keys):
        def cell(gpus):
            made = task(batch_size or 128 * gpus, stored, home, **keys)
            found = estimate(made, gpus, Resources(**resources or {}), **hardware or {})
            return f"{rounded(found.images_per_second)} ({found.bound})"

        return row(title, cell)

    def needs(title, stored):
        def figures(gpus):
            made, resources = task(128 * gpus, stored, "s3://data"), Resources(buffer_mb=2048)
            found, sampler = estimate(made, gpus, resources), made.training.sampler
            pace = found.without("storage")
            requests = scaling.requests(sampler, gpus, resources, Hardware()) / sampler.batch_size
            return found.decode_cores, pace * stored / 1e9, pace * requests

        for i, name in enumerate(["decoding cores", "GB/s from storage", "requests/s"]):
            yield row(f"{title}: {name}", lambda gpus, i=i: rounded(figures(gpus)[i]))

    yield speed("128 images a GPU, on local disks", stored=ORIGINAL)
    yield speed("With 11 cores a GPU", stored=ORIGINAL, hardware={"cores_per_gpu": 11})
    yield speed("From S3", stored=ORIGINAL, home="s3://data")
    yield speed("From S3, shrunk, `buffer_mb: 2048`", home="s3://data", resources={"buffer_mb": 2048})
    yield speed("Over TCP, at 5 GB/s", hardware={"network_gb_s": 5})
    yield speed("`parallel: hsdp`", parallel="hsdp")
    yield speed("`parallel: fsdp`, `cuda_graphs`", parallel="fsdp", cuda_graphs=True)
    yield speed("A batch of 4,096 in all", 4096)
    yield speed("The same with `cuda_graphs`", 4096, cuda_graphs=True)
    yield from needs("Original", ORIGINAL)
    yield from needs("Shrunk", SHRUNK)
    for model in ("ViT-S/16", "ViT-B/16", "ViT-L/16", "ViT-H/14"):
        found = [estimate(task(128, stored, model=model), 1) for stored in (ORIGINAL, SHRUNK)]
        cores = " | ".join(str(int(each.decode_cores) + 2) for each in found)
        yield f"| {model} | {rounded(found[0].without('decoding'))} | {cores} |"


def test_the_guide_has_the_models_figures(task):
    missing = [row for row in guide_rows(task) if row not in GUIDE]
    missing += [
        start for name, value in vars(Hardware()).items() if (start := f"| `{name}` | {value:,} |") not in GUIDE
    ]
    assert not missing, "\n".join(missing)
