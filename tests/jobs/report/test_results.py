"""The report's numbers, from outputs whose metrics are set by hand."""

import csv
import io

import pytest

from tests.outputs import Output
from vitrail.jobs.report import charts, tables, vtab
from vitrail.jobs.report.results import ComparedModel, Result, models, results
from vitrail.jobs.report.trials import read_outputs

CLIP_BENCHMARK = [
    *("caltech101", "cifar100", "dtd", "flowers", "pets", "sun397", "svhn"),
    *("pcam", "eurosat", "resisc45", "diabetic_retinopathy"),
    *("clevr_count_all", "clevr_closest_object_distance", "dmlab", "dsprites_label_x_position"),
    *("dsprites_label_orientation", "kitti_closest_vehicle_distance"),
    *("smallnorb_label_azimuth", "smallnorb_label_elevation"),
]


def finish(output, stage, metrics=None, swept=None, source=None, settings=None, **facts):
    """Add a finished trial, and return its folder as `source` names it."""
    number = len(output.entry(stage).get("trials", ()))
    own = {key: value for key, value in (swept or {}).items() if not key.startswith("pretrain.")}
    settings = {"seed": 0, "train": {"digits": None}} | own | (settings or {})
    output.end(output.start(stage, number, swept, settings=settings, source=source, **facts), metrics=metrics or {})
    return f"stages/{stage}/{number}"


def results_of(*outputs):
    read = read_outputs([output.location for output in outputs])
    return results(models(trial for output in read for trial in output.trials))


def summarised(found):
    return [(result.model.name, result.settings, result.dataset, round(result.mean, 6)) for result in found]


def test_seeds_are_pooled_along_a_chain_and_other_settings_are_not(tmp_path):
    output = Output(tmp_path, {"pretrain": "pretrain", "probe": "fewshot"})
    for (data, size), accuracies in {("small", 100): (0.5, 0.6, 0.7), ("large", 900): (0.8,)}.items():
        for seed, accuracy in enumerate(accuracies):
            swept = {"train": data, "seed": seed}
            source = finish(output, "pretrain", swept=swept, settings={"steps": size}, train_samples=size)
            metrics = {"pets/5shot": accuracy, "pets/5shot_std": 0.3}
            finish(output, "probe", metrics, {f"pretrain.{key}": value for key, value in swept.items()}, source)
    small, large = found = results_of(output)
    assert summarised(found) == [("ViT-Ti/4", "train=small", "pets", 0.6), ("ViT-Ti/4", "train=large", "pets", 0.8)]
    assert (small.deviation, large.deviation) == (pytest.approx(0.1), None)
    assert (small.model.images, large.model.images) == (100, 900)
    [table] = tables.result_tables(found)
    assert [(row[1].text, row[1].aside, "best" in row[1].style) for row in table.rows] == [
        ("60.00", "± 10.00 (3)", False),
        ("80.00", "", True),
    ]


def test_a_stage_that_selects_shows_its_winner_and_one_that_does_not_shows_all(tmp_path):
    output = Output(tmp_path, {"pretrain": "pretrain", "pets": "finetune", "cifar": "finetune"})
    source = finish(output, "pretrain")
    for stage in ("pets", "cifar"):
        for lr, top1 in ((0.01, 0.7), (0.03, 0.9)):
            finish(output, stage, {f"{stage}/top1": top1}, {"lr": lr}, source)
    output.end(output.start("cifar", 9, {"lr": 9}), "failed", metrics={"cifar/top1": 0.1})
    output.end("pets", selected="lr=0.03")
    assert [row[1:] for row in summarised(results_of(output))] == [
        ("lr=0.03", "pets", 0.9),
        ("lr=0.01", "cifar", 0.7),
        ("lr=0.03", "cifar", 0.9),
    ]


def test_outputs_are_pooled_over_seeds_but_a_repeat_is_no_new_seed(tmp_path):
    outputs = [Output(tmp_path / name, {"pretrain": "pretrain"}) for name in "abc"]
    for output, seed, top1 in zip(outputs, (0, 1, 0), (0.5, 0.7, 0.51), strict=True):
        finish(output, "pretrain", {"val/top1": top1}, settings={"seed": seed})
    a, b, c = outputs
    assert summarised(results_of(a, b)) == [("ViT-Ti/4", "", "val", 0.6)]
    assert [row[1::2] for row in summarised(results_of(a, c))] == [("output=a", 0.5), ("output=c", 0.51)]


def test_weights_from_outside_are_one_model_with_no_known_cost(tmp_path):
    output = Output(tmp_path, {"pets": "finetune", "cifar": "finetune"})
    for stage in ("pets", "cifar"):
        finish(output, stage, {f"{stage}/top1": 0.9}, source="hf://google/vit", settings={"train": stage})
    pets, cifar = results_of(output)
    assert pets.model is cifar.model and pets.model.flops is None and pets.settings == "from=hf://google/vit"


@pytest.mark.parametrize("names", [CLIP_BENCHMARK, [task.replace(" ", "-") for task in vtab.TASKS]])
def test_each_vtab_task_is_recognised(names):
    assert [vtab.task_of(f"wds_vtab-{name}-test") for name in names] == list(vtab.TASKS)
    assert [vtab.task_of(name) for name in ("cifar10-test", "imagenet", "caltech256")] == [None] * 3


def vtab_output(folder, tasks, seeds=(0,)):
    """Task i of 19 scores i%, and 2% more with each seed. Its hold-out scores 99%."""
    output = Output(folder, {"pretrain": "pretrain", "vtab": "finetune"})
    source = finish(output, "pretrain")
    for i, task in enumerate(tasks, 1):
        for seed in seeds:
            metrics = {f"{task}-test/top1": (i + 2 * seed) / 100, f"{task}-val/top1": 0.99}
            finish(output, "vtab", metrics, {"train": f"{task}-train", "seed": seed}, source)
    return output


def test_vtab_is_the_plain_mean_of_its_tasks(tmp_path):
    [suite] = vtab.vtab_scores(results_of(vtab_output(tmp_path, CLIP_BENCHMARK, seeds=(0, 1))))
    means = {name: round(100 * mean.mean, 9) for name, mean in suite.means.items()}
    assert means == {"VTAB-1k": 11, "Natural": 5, "Specialised": 10.5, "Structured": 16.5}  # the groups' mean is 10.67
    assert suite.means["VTAB-1k"].deviation == pytest.approx(0.02 / 2**0.5)


def test_vtab_has_no_mean_while_a_task_is_missing(tmp_path):
    [suite] = vtab.vtab_scores(results_of(vtab_output(tmp_path, CLIP_BENCHMARK[:-1])))
    assert list(suite.means) == ["Natural", "Specialised"]


def test_no_csv_cell_is_a_formula(tmp_path):
    output = Output(tmp_path, {"pretrain": "pretrain"})
    finish(output, "pretrain", {"-1-2/top1": 0.25}, model={"name": '=1+1,"é"\n', "family": "custom", "parameters": 7})
    [row] = csv.DictReader(io.StringIO(tables.results_csv(results_of(output)).decode()))
    assert (row["model"], row["dataset"], row["mean"], row["std"]) == ('\'=1+1,"é"\n', "'-1-2", "0.25", "")


def test_runs_of_equal_flops_are_not_joined_by_the_noise_in_their_hours():
    def result(flops, hours, accuracy):
        model = ComparedModel("ViT", "", "vit", 1, "ViT", (), flops=flops, device_hours=hours)
        return Result("pretrain", model, "", "test", "top1", {(0,): accuracy})

    series = [result(2e9, 2.0, 0.75), result(1e9, 1.1, 0.25), result(1e9, 0.9, 0.5)]
    assert charts.frontier(charts.HOURS, series).tolist() == [[0.9, 50], [2, 75]]


def test_a_stage_that_stopped_early_costs_the_steps_that_it_took(tmp_path):
    output = Output(tmp_path, {"pretrain": "pretrain"})
    finish(output, "pretrain", {"val/top1": 0.5})
    output.end("pretrain", best_step=10, last_step=25)
    [result] = results_of(output)
    assert (result.model.images_seen, result.model.flops) == (1600, 2.5e11)
