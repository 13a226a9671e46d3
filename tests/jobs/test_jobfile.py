"""Job files as people write them, and what is said about their mistakes."""

import pytest

from tests.jobs.samples import digits_job, trial_of
from vitrail.errors import UserError
from vitrail.jobs.settings.jobfile import dump_job, load_job

CLEAN = """\
name: job
datasets:
  train: data/train
  test: {shards: "s3://bucket/test-{0..3}.tar", slice: [0, 0.5]}
stages:
  pre:
    kind: pretrain
    model: ViT-B/16
    train: train
    eval: [test]
    steps: 10000
    optimizer: {lr: 0.001}
  tune:
    kind: finetune
    from: pre
    train: train
    epochs: 2
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_job(path, overrides)

    return load


def settings(job, stage="pre"):
    return job.stages[stage].variants[0].settings


def test_locations_start_at_the_job_file(load, tmp_path):
    job = load(CLEAN)
    assert (job.output, job.datasets["train"].shards) == (f"{tmp_path}/runs/job", (f"{tmp_path}/data/train",))
    assert job.relative_keys == ("output", "datasets.train")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n").rstrip(),
        f"---\n# caf\u00e9\n{CLEAN}...\n",
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"1E-3"'),
        CLEAN.replace("10000", "10_000"),
        CLEAN.replace("10000", "1e4"),
        CLEAN.replace("10000", "010000"),
        CLEAN.replace("[test]", "test"),
        CLEAN.replace(
            "    steps", "    ema: off\n    compile: auto\n    augment: {mixup: 0, randaugment: no}\n    steps"
        ),
        "x-shared: &shared {train: train, steps: 1}\n"
        + CLEAN.replace("    train: train\n    eval", "    <<: *shared\n    eval"),
    ],
    ids=range(13),
)
def test_a_file_as_people_save_it_equals_the_clean_one(load, saved):
    expected, found = load(CLEAN), load(saved)
    assert (found.stages, found.datasets) == (expected.stages, expected.datasets)


def test_names_that_yaml_would_take_for_other_things_stay_names(load):
    text = (
        CLEAN.replace("name: job", "name: 2026-01-31")
        .replace("  train: data", "  2024: data")
        .replace("  test:", "  no:")
    )
    job = load(text.replace("train: train", "train: 2024").replace("[test]", '["no"]'))
    assert (job.name, list(job.datasets), list(settings(job).train)) == ("2026-01-31", ["2024", "no"], ["2024"])


def test_home_spaces_and_brackets_in_paths(load, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/someone")
    job = load(CLEAN.replace("data/train", "~/my data [v2]/train").replace("from: pre", "from: ../old run/weights"))
    assert job.datasets["train"].shards == ("/home/someone/my data [v2]/train",)
    assert settings(job, "tune").source == f"{tmp_path.parent}/old run/weights"


def test_overrides_reach_any_key(load):
    job = load(
        CLEAN,
        *("workers=2", "stages.tune.steps=5", "stages.pre.model.depth=2", "stages.pre.augment.mixup=2e-1"),
        *("datasets.train.slice=[0, 0.1]", "stages.tune.sweep.optimizer.lr=[1, 2]", "stages.tune.optimizer.lr=3"),
    )
    pre, tune = settings(job), settings(job, "tune")
    assert (job.workers.min, job.workers.max, tune.steps, tune.epochs, tune.optimizer.lr) == (2, 2, 5, None, 3)
    assert (pre.model.name, pre.model.depth, pre.augment.mixup) == ("ViT-B/16", 2, 0.2)
    assert job.datasets["train"].slice == (0, 0.1)


@pytest.mark.parametrize(
    ("axis", "values", "override", "is_overruled"),
    [
        ("optimizer.lr, batch_size", "[[1, 8], [2, 16]]", "optimizer.lr=3", True),
        ("optimizer", "[{lr: 1}, {lr: 2}]", "optimizer.lr=3", True),
        ("optimizer.lr", "[1, 2]", "optimizer={lr: 3}", True),
        ("epochs", "[1, 2]", "steps=3", True),
        ("optimizer.lr", "[1, 2]", "optimizer.lr=3", False),
        ("epochs", "[1, 2]", "optimizer.lr=3", False),
        ("optimizer.weight_decay", "[0, 1]", "optimizer={lr: 3}", False),
    ],
)
def test_an_override_takes_effect_or_is_refused(load, axis, values, override, is_overruled):
    arguments = f"{CLEAN}    sweep:\n      {axis}: {values}\n", f"stages.tune.{override}"
    if is_overruled:
        with pytest.raises(UserError, match=f"overruled by the stage's sweep over `{axis}`"):
            load(*arguments)
    else:
        variants = load(*arguments).stages["tune"].variants
        assert all(3 in (each.settings.optimizer.lr, each.settings.steps) for each in variants)


def test_an_override_changes_one_use_of_an_anchor(load):
    text = CLEAN.replace("{lr: 0.001}", "&o {lr: 0.001}") + "    optimizer: *o\n"
    job = load(text, "stages.pre.optimizer.lr=5")
    assert (settings(job).optimizer.lr, settings(job, "tune").optimizer.lr) == (5, 0.001)


def test_the_dumped_job_reads_back_and_holds_no_secret(load):
    text = CLEAN + "    sweep: {from: [pre, ./w], optimizer.lr: [1e-5, 1]}\n"
    job = load(text + "tracking: {uri: 'postgresql://me:hunter2@db/mlflow'}\n", "stages.pre.steps=3")
    again = load(dump_job(job))
    assert "hunter2" not in dump_job(job)
    assert (again.stages, again.datasets, again.output, again.relative_keys) == (
        job.stages,
        job.datasets,
        job.output,
        (),
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps:", "stepz:", r"stages.pre: unknown key `stepz`. Did you mean `steps`\?"),
        ("{lr:", "{lrr:", r"stages.pre.optimizer: unknown key `lrr`. Did you mean `lr`\?"),
        ("datasets:", "dataset:", r"unknown key `dataset`. Did you mean `datasets`\?"),
        ("kind: pretrain", "kind: pre-train", r"stages.pre.kind cannot be `pre-train`. Did you mean `pretrain`"),
        ("[test]", "[tset]", r"stages.pre.eval: there is no dataset `tset`. Did you mean `test`"),
        ("from: pre", "from: tune", r"stages.tune.from: no pretrain or finetune stage `tune` comes before"),
        ("    from: pre\n", "", r"stages.tune.from: is missing"),
        ("    epochs: 2", "    epochs: 2\n    shots: 5", r"stages.tune.shots is for fewshot stages"),
        ("    epochs: 2", "    epochs: 2\n    steps: 5", r"stages.tune: give either `epochs` or `steps`"),
        ("10000", "0", r"stages.pre.steps: should be greater than or equal to 1, not 0"),
        ("10000", "true", r"stages.pre.steps: should be a number"),
        ("10000", "10,000", r"stages.pre.steps: .* not '10,000'"),
        ("0.001", "nan", r"stages.pre.optimizer.lr: should be a finite number"),
        ("name: job", "name: ../job", r"name: `../job` is not a name"),
        ("name: job", "name: job\nformat: 2", r"format is 2"),
        ("name: job", "name: job\nworkers: {min: 4, max: 2}", r"workers: min \(4\) is above max \(2\)"),
        ("name: job", "name: job\nworkers: 0", r"workers: should be greater than or equal to 1"),
        (
            "    steps: 10000",
            "    steps: 1\n    steps: 2",
            r"line 12: the key `steps` is repeated; it is also on line 11",
        ),
        ("name: job", "name:\xa0job", r"line 2: .*no-break spaces"),
        ("    steps", "\tsteps", r"line 11: .*Indent with spaces"),
        ('"s3://bucket/test-{0..3}.tar"', "s3://bucket/test-{0..3}.tar", r"line 4: .* put quotes"),
        ("data/train", "'pipe:curl -s http://x'", r"pipe: URLs run a shell"),
        ("data/train", "!!python/object/apply:os.getcwd []", r"line 3: could not determine a constructor"),
        (
            "    epochs: 2",
            "    epochs: 2\n    sweep: {optimizer.lrr: [1]}",
            r"stages.tune.optimizer: unknown key `lrr`",
        ),
        ("    epochs: 2", "    epochs: 2\n    sweep: {seed: 1}", r"`seed` needs a list"),
        ("    epochs: 2", "    epochs: 2\n    sweep: {'seed, ema': [[1]]}", r"must be a list of 2 values"),
        ("    epochs: 2", "    epochs: 2\n    sweep: {seed: [1, 1]}", r"lists 1 twice"),
    ],
)
def test_a_mistake_is_named(load, old, new, message):
    assert old in CLEAN
    with pytest.raises(UserError, match=f"job.yaml.*{message}"):
        load(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("override", "message"),
    [("steps", "is not an override"), ("stages.pr.steps=1", "no stage `pr`"), ("seed=[", "The override of seed")],
)
def test_a_mistaken_override_is_named(load, override, message):
    with pytest.raises(UserError, match=message):
        load(CLEAN, override)


BOMB = "x-0: &a0 [1]\n" + "".join(f"x-{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))
NUMBERS = list(range(1, 201))
THOUSAND = f"{{seed: {NUMBERS[:40]}, batch_size: {NUMBERS[:25]}}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "#" * 5_000_000, "limit of 4 MiB"),
        ("name: " + "[" * 100_000, "deeper than the limit of 32"),
        (BOMB + CLEAN, "expands past the limit"),
        (f"x-a: &a {'w' * 50_000}\nx-b: [{'*a, ' * 100}]\n{CLEAN}", "expands past the limit of .* 4 MiB"),
        (f"{CLEAN}    sweep:\n      ? {'a.' * 5000}a\n      : [1]", "deeper than the limit of 32"),
        (f"{CLEAN}    batch_size: 1e11", "batch_size: should be less than or equal to 1048576"),
        (CLEAN.replace("slice: [0, 0.5]", "read_run: 1e11"), "read_run: should be less than or equal to 65536"),
        (f"{CLEAN}seed: {'1' * 5000}", "line 18: this is no integer"),
        (f"{CLEAN}seed: !!bool maybe", "line 18: this is no bool"),
        (f"{CLEAN}seed: !!timestamp soon", "line 18: could not determine a constructor"),
        (f"{CLEAN}    class_weights: {[1] * 2500}\n    sweep: {THOUSAND}", "tune takes the job past the limit"),
        (CLEAN + "".join(f"  s{i}: {{sweep: {THOUSAND}}}\n" for i in range(11)), "s9 takes the job past the limit"),
        ("name: &a [*a]", "expands past the limit"),
        (
            f"{CLEAN}    sweep: {{seed: {NUMBERS}, steps: {NUMBERS}, batch_size: {NUMBERS}}}",
            "8,000,000 trials; the limit",
        ),
        ("# caf\u00e9\n".encode("cp1252") + CLEAN.encode(), "not UTF-8"),
        ("", "not a job file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_input_past_a_limit_is_refused(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_a_key_of_a_mapping_that_is_no_text_is_named():
    with pytest.raises(UserError, match="unknown key `7`"):
        load_job({"name": "job", 7: "seed"})


def test_an_override_or_a_mapping_that_nests_too_deep_is_refused(load):
    with pytest.raises(UserError, match="deeper than the limit of 32"):
        load(CLEAN, "a." * 5000 + "a=1")
    endless = {"name": "job"}
    endless["stages"] = endless
    with pytest.raises(UserError, match="deeper than the limit of 32"):
        load_job(endless)


def test_more_epochs_than_can_be_counted_are_refused(digits, tmp_path):
    with pytest.raises(UserError, match=r"epochs is 1e\+300, .* limit of 1,000,000,000,000 steps"):
        trial_of(digits_job(digits, tmp_path, steps=None, epochs=1e300))
