import dataclasses
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

from tests import drawings
from tests.model import pairs
from tests.model.miniatures import miniature, saved
from vitrail.errors import UserError
from vitrail.jobs.commands.recipes import FOLDER, recipes
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.jobs.worker.memory import worker_bytes
from vitrail.pipeline.pack.packing import PackOptions, pack
from vitrail.pipeline.pack.writer import write_shard

NAMES = sorted(file.stem for file in FOLDER.glob("*.yaml"))
TRANSFERS = ["transfer-imagenet", "transfer-cifar10", "transfer-cifar100", "transfer-pets", "transfer-flowers"]
PRETRAINING = ["pretrain-imagenet", "pretrain-imagenet21k", "pretrain-jft", "baseline-vit-s16", "whole-chain"]


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """A folder with stand-ins for the datasets, laid out as the recipes' download commands leave them."""
    folder, png = tmp_path_factory.mktemp("downloads"), io.BytesIO()
    Image.new("RGB", (4, 4)).save(png, "PNG")

    def shard(path, key):
        write_shard(
            str(folder / "data" / path), [(key.format(i + 1), png.getvalue(), "png", i % 4) for i in range(100)]
        )

    for name, prefix in {"imagenet-1k": "imagenet1k", "imagenet-21k": "imagenet22k"}.items():
        shard(f"{name}/{prefix}-train-0000.tar", "n01440764_{}")
        shard(f"{name}/{prefix}-validation-00.tar", "ILSVRC2012_val_{:08d}")
    for name in ("cifar10", "cifar100", "pets", "flowers"):
        shard(f"{name}/train/0.tar", "s{:07d}")
        shard(f"{name}/test/0.tar", "s{:07d}")
    shard("large/0.tar", "{}")
    (folder / "data" / "real.json").write_text(json.dumps([[0, 1], []] * 25_000))
    saved(folder / "weights", miniature("vit"))
    return folder


def long_enough(file):
    """Return overrides for the stages that count epochs: on the stand-ins, those would end within their warm-up."""
    stages = yaml.safe_load(file.read_text())["stages"]
    return [f"stages.{name}.steps=20000" for name, stage in stages.items() if "epochs" in stage]


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_is_listed_copied_out_and_loads(tmp_path, capsys, name):
    recipes()
    assert f"\n{name} " in "\n" + capsys.readouterr().out
    recipes(name, tmp_path)
    assert load_job(tmp_path / f"{name}.yaml").stages


@pytest.mark.parametrize("name", PRETRAINING + TRANSFERS)
def test_a_recipe_resolves_on_data_in_its_published_layout(downloads, name):
    recipes(name, downloads)
    file = downloads / f"{name}.yaml"
    job = load_job(file, ["stages.finetune.from=./weights"] if name in TRANSFERS else long_enough(file))
    read = [shards for dataset in job.datasets.values() for shards in dataset.shards]
    for folder in re.findall(r"--local-dir ([-a-z0-9/]+)", file.read_text()):
        assert any(shards.startswith(f"{downloads}/{folder}") for shards in read), f"{folder} is downloaded in vain"
    for stage, trials in resolve(job, Assets(job)).items():
        sweeps = job.stages[stage].kind == "finetune"
        rates = {trial.task.training.optimization.lr for trial in trials if sweeps}
        assert (len(trials), len(rates)) == ((4, 4) if sweeps else (1, 0))
        assert sweeps == str(job.stages[stage].select).endswith("holdout/top1")


def trials_of(folder, name, *overrides):
    recipes(name, folder)
    file = folder / f"{name}.yaml"
    job = load_job(file, [*long_enough(file), *overrides])
    return [trial for [trial] in resolve(job, Assets(job)).values()]


def test_the_later_recipes_resolve(downloads):
    trials = trials_of(downloads, "pretrain-deit3") + trials_of(downloads, "pretrain-mae", "datasets.bank.slice=[0, 1]")
    assert [round(trial.flops / trial.images_seen / 1e9) for trial in trials] == [77, 105, 58]
    [tuned] = trials_of(downloads, "finetune-mae", "stages.finetune.from=./weights")
    assert tuned.task.card.architecture.pool == "patches"
    data = (f"datasets.{name}={{shards: data/pets/train, keep_seen: true}}" for name in ("web", "train", "val"))
    *_, big, small = trials_of(
        downloads, "adapt-and-distill", *data, "stages.adapt.from=./weights", "stages.small.from=./weights"
    )
    assert small.follows == {"objective.teacher": big} and small.task.card.architecture.classes == 4


def test_dinos_recipes_resolve_and_the_large_one_fits_an_80_gb_card(downloads):
    [large] = trials_of(downloads, "pretrain-dino")
    execution = dataclasses.replace(large.task.execution, micro_batch_size=64, precision="bf16")
    assert worker_bytes(dataclasses.replace(large.task, execution=execution), 32, 32) < 80e9
    data = (f"datasets.{name}={{shards: data/pets/train, keep_seen: true}}" for name in ("web", "train", "val"))
    weights = "stages.adapt.from=./weights", "stages.small.from=./weights", "stages.adapt.resolution=32"
    adapt, small, _ = trials_of(downloads, "adapt-dino", *data, *weights)
    assert small.follows == {"objective.teacher": adapt} and small.task.card.architecture.classes == 0


def test_noisy_student_resolves_on_a_teachers_labels(downloads):
    weights = (f"stages.{name}.from=./weights" for name in ("clean", "guessed", "student"))
    *_, student = trials_of(downloads, "noisy-student", "datasets.web={shards: data/large, label: none}", *weights)
    assert student.awaits == ("clean", "guessed") and student.task.training.sampler.shares == (0.25, 0.75)


def test_the_recipes_for_captions_resolve(tmp_path):
    pairs.write_captioned(tmp_path / "data/web", 400)
    pairs.write_captioned(tmp_path / "data/cc12m", 4)
    drawings.write_splits(tmp_path / "data/wds-imagenet", {"test": 10})
    pairs.save(pairs.siglip, tmp_path / "siglip")
    text = "stages.pretrain.objective.text=./siglip"
    tuned = trials_of(tmp_path, "finetune-siglip", "stages.before.from=./siglip", "stages.align.from=./siglip")
    assert [len(trial.task.metrics) > 1 for trial in tuned] == [True] * 3
    [lit] = trials_of(
        tmp_path, "pretrain-lit", text, "stages.pretrain.from=./siglip", "stages.pretrain.objective.tokens=8"
    )
    [new] = trials_of(tmp_path, "pretrain-cc12m", text)
    assert (lit.task.card.text.tokenizer.length, new.task.card.text.width) == (8, 768)


def test_the_fashion_recipe_resolves_on_what_its_header_packs(tmp_path):
    header = (FOLDER / "pretrain-fashion-mnist.yaml").read_text()
    source, packed = re.search(r"--local-dir (\S+)\n#\s+vitrail pack \1 (\S+)", header).groups()
    (tmp_path / source / "fashion_mnist").mkdir(parents=True)
    (tmp_path / source / "README.md").write_text("The dataset's card")
    for split, shades in {"train": range(200), "test": range(200, 220)}.items():
        rows = []
        for shade in shades:
            Image.new("L", (28, 28), shade).save(png := io.BytesIO(), "PNG")
            rows.append({"image": {"bytes": png.getvalue(), "path": None}, "label": shade % 10})
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / source / f"fashion_mnist/{split}-00000-of-00001.parquet")
    pack(str(tmp_path / source), str(tmp_path / packed), PackOptions())
    [trial] = trials_of(tmp_path, "pretrain-fashion-mnist")
    assert trial.task.card.architecture.classes == 10


@pytest.mark.parametrize(
    "name", sorted(set(NAMES) - {"adapt-and-distill", "adapt-dino", "finetune-siglip", "noisy-student"})
)
def test_a_published_recipe_leans_on_no_default_that_follows_the_data_and_counts_every_image(name):
    job = load_job(FOLDER / f"{name}.yaml")
    for stage in (variant.settings for each in job.stages.values() for variant in each.variants):
        scored = [*stage.eval, *(name for probe in getattr(stage, "probes", {}).values() for name in probe.eval)]
        assert all(job.datasets[name].keep_seen for name in scored)
        if stage.trains:
            assert None not in (
                stage.batch_size,
                stage.optimizer.name,
                stage.optimizer.lr,
                stage.optimizer.weight_decay,
            )
            assert stage.loss != "sigmoid" or stage.head == "keep" or stage.head_bias is not None
        if stage.kind == "finetune":
            assert stage.resolution and (stage.augment.crop_area or stage.augment.crop == "none")


def test_a_copy_never_overwrites(tmp_path):
    (tmp_path / "mine.yaml").write_text("edited")
    with pytest.raises(UserError, match=r"mine.yaml: File exists"):
        recipes("transfer-pets", tmp_path / "mine.yaml")
    assert (tmp_path / "mine.yaml").read_text() == "edited"


def test_an_unknown_recipe_suggests_the_nearest():
    with pytest.raises(UserError, match="Did you mean `transfer-pets`"):
        recipes("transfer-pet")
