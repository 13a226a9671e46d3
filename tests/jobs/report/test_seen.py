"""Images that had been trained on are shown as a count, beside the scores that they would inflate."""

import csv
import io

from tests.outputs import Output
from vitrail.jobs.commands.results import print_results
from vitrail.jobs.output import wording
from vitrail.jobs.report import tables
from vitrail.jobs.report.results import models, results
from vitrail.jobs.report.trials import read_outputs

METRICS = {
    "val/seen": 52,
    "val/top1": 0.5,
    "val/count": 20,
    "bench/top1": 0.96,
    "bench/seen": 1200,
    "bench/seen_scored": 1200,
    "test/top1": 0.4,
    "test/seen": 0,
    "test/probe_knn_top1_seen": 1,
}


def test_in_words():
    assert wording.by_dataset(METRICS) == {
        "val": "top-1 50.0%, 20 images, leaves out 52 images seen in training",
        "bench": "top-1 96.0%, includes 1,200 images seen in training",
        "test": "top-1 40.0%, kNN top-1 leaves out 1 image seen in training",
    }
    assert list(wording.headline(METRICS)) == ["val/top1", "bench/top1", "test/top1"]


def test_in_the_commands_table_and_the_report(tmp_path, capsys):
    output = Output(tmp_path, {"tune": "pretrain"})
    output.end(output.start("tune"), metrics=METRICS)
    print_results(output.entry())
    assert "leaves out 52 images seen in training" in capsys.readouterr().out
    found = results(models(read_outputs([output.location])[0].trials))
    [table] = tables.result_tables(found)
    [row] = table.rows
    assert [(head.text, cell.text, cell.aside) for head, cell in zip(table.head, row, strict=True)][1:] == [
        ("val", "50.00", ""),
        ("val", "52", "left out"),
        ("bench", "96.00", ""),
        ("bench", "1,200", "included"),
        ("test", "40.00", ""),
    ]
    lines = csv.DictReader(io.StringIO(tables.results_csv(found).decode()))
    assert [(line["seen"], line["seen_scored"]) for line in lines] == [("52", "0"), ("1200", "1200"), ("0", "0")]
