"""Fills one MLflow run with what it lacks."""

import hashlib
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.utils.file_utils import local_file_uri_to_path

from vitrail.cluster import storage
from vitrail.jobs.output import breakdown, journal, report_files, saved_job, trial_file, wording
from vitrail.jobs.report import artifacts
from vitrail.jobs.tracking.client import short_text, texts, uploading, valid_name
from vitrail.jobs.tracking.layout import BEST_TAG, RunRecord

PARENT_TAG, JOB_TAG, KEY_TAG = "mlflow.parentRunId", "vitrail.job", "vitrail.key"
_JOURNAL_TAG = "vitrail.copied.journal"
_NAME_TAG, _SELECTED_TAG, _REPORT_TAG = "mlflow.runName", "vitrail.selected", "vitrail.report"
SUPERSEDED_TAG = "vitrail.superseded"
_OPTIONAL_TAGS = ("vitrail.error", "vitrail.weights", "vitrail.best_step", _SELECTED_TAG, BEST_TAG, SUPERSEDED_TAG)
# Starts the names of the evaluations of a trial with `keep_best`. MLflow shows a metric's last point as its value, so
# under one name either the kept score would be hidden, or it would end the curve in a jump that never happened.
_CURVE = "curve/"
_BATCH = 1000  # metrics a request: MLflow's limit


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _bookmark(segments: Sequence[str]) -> str:
    """Return the count and a digest of the journal segments, to record how far the journal has been copied."""
    names = "\n".join(segment.rpartition("/")[2] for segment in segments)
    return f"{len(segments)} {_digest(names.encode())}"


class RunCopy:
    """One MLflow run, with a cache of what it holds so that only what it lacks is sent."""

    def __init__(
        self, client: MlflowClient, run: Run, answer: Callable[..., None], steps: dict[str, set[int]] | None = None
    ) -> None:
        self.client, self.answer = client, answer
        self.id: str = run.info.run_id
        self.experiment: str = run.info.experiment_id
        self.status: str = run.info.status
        self.tags: dict[str, str] = dict(run.data.tags)
        self._artifact_uri: str = run.info.artifact_uri
        self.active_until = 0  # in milliseconds since 1970: the end of its last step, if known
        self.steps = steps or {}  # metric -> steps that MLflow has; filled in as needed
        self._parameters: dict[str, str] = dict(run.data.params)
        self._latest: dict[str, float] = dict(run.data.metrics)
        self._applied: RunRecord | None = None
        self._settled_files: set[str] = set()  # files that need no further look
        self._report_state: object = None  # what the report was last attached for

    def update(self, wanted: RunRecord, parent_id: str | None) -> None:
        """Bring the run's parameters, tags, metrics and status up to `wanted`."""
        self._copy_results(wanted.reliability, next_step=True)
        if wanted != self._applied:
            self._settled_files.clear()
            self._copy_parameters_and_tags(wanted, parent_id)
        elif wanted.status != "RUNNING":
            return
        if wanted.folder:
            self._copy_journal(wanted.folder, _CURVE if wanted.keeps_best else "")
        self._copy_results(wanted.results, next_step=not wanted.folder, first_step=wanted.best_step)
        self.set_status(wanted.status)
        self._applied = wanted

    def withdraw_old_scores(self, wanted: RunRecord) -> None:
        """End each score that the run no longer has with a NaN. MLflow cannot delete a metric."""
        now, current = round(1000 * time.time()), {"train/loss", *map(valid_name, wanted.results)}
        current |= {_CURVE + key for key in current}
        old = [key for key, value in self._latest.items() if wording.is_score(key) and not math.isnan(value)]
        self._log(
            Metric(key, math.nan, now, self._step_for(key, next_step=not wanted.folder))
            for key in old
            if key not in current
        )

    def mark_superseded(self) -> None:
        """Say in its name and tags that the run is no part of the job any more. `update` undoes this."""
        for tag in self.tags.keys() & {_SELECTED_TAG, BEST_TAG}:
            self._delete_tag(tag)
        if SUPERSEDED_TAG not in self.tags:
            name = self.tags.get(_NAME_TAG, "").removeprefix("(best) ")
            self.set_tags({SUPERSEDED_TAG: "true", _NAME_TAG: f"(superseded) {name}"})
        self._applied = None

    def attach(self, files: Mapping[str, str]) -> None:
        """Upload the files (locations by name) that exist and that the run does not hold in this version."""
        for name, location in files.items():
            if location in self._settled_files:
                continue
            try:
                data = storage.read(location)
            except FileNotFoundError:
                if self.status == "RUNNING":
                    continue
            else:
                if name in (saved_job.FILE, trial_file.FILE):
                    data = storage.redact(data.decode()).encode()
                else:
                    self._restrict_artifacts(location)
                self._attach(name, data)
            self._settled_files.add(location)

    def attach_report(self, output: str, stamp: str | None, has_superseded_runs: bool) -> None:
        """Attach the output's report, marked as superseded unless it shows the results that `stamp` stands for.

        While the job runs, `stamp` is None: its results are not known yet, so a report that is attached stays as it is.
        """
        state = (stamp, has_superseded_runs)
        if state == self._report_state or (stamp is None and f"vitrail.copied.{report_files.PAGE}" in self.tags):
            return
        locations = {name: storage.join(output, name) for name in report_files.NAMES}
        existing = {name: storage.read(location) for name, location in locations.items() if storage.exists(location)}
        files = {name: data for name, data in existing.items() if report_files.is_ours(name, data)}
        if report_files.PAGE in files:
            shown = report_files.stamp_in(files[report_files.PAGE])
            is_superseded = stamp is not None and (shown != stamp if shown else has_superseded_runs)
            self._restrict_artifacts(locations[report_files.PAGE])
            for name, data in files.items():
                self._attach(name, report_files.superseded(name, data) if is_superseded else data)
            self.set_tags({_REPORT_TAG: "superseded" if is_superseded else "current"})
        elif stamp is not None and f"vitrail.copied.{report_files.PAGE}" in self.tags and has_superseded_runs:
            self.set_tags({_REPORT_TAG: "superseded"})  # the output has lost the report that MLflow holds
        if stamp is not None:
            self._report_state = state

    def attach_breakdowns(self, locations: Mapping[str, str]) -> None:
        """Upload each breakdown as files for people to look at, in a folder that has the dataset's name."""
        for dataset, location in locations.items():
            if location not in self._settled_files and storage.exists(location):
                tag, digest = valid_name(f"vitrail.copied.breakdown.{dataset}"), _digest(storage.read(location))
                self._restrict_artifacts(location)
                if self.tags.get(tag) != digest:
                    self._upload(artifacts.files(dataset, breakdown.read(location)), valid_name(dataset))
                    self.set_tags({tag: digest})
            self._settled_files.add(location)

    def set_status(self, status: str) -> None:
        """Set the run's status if it has changed. A run ends at the time of its last step, where that is known."""
        if status == self.status:
            return
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status, self.active_until or None)
        self.status = status

    def set_tags(self, tags: Mapping[str, str]) -> None:
        """Send the tags whose values have changed."""
        changed = {key: value for key, value in tags.items() if self.tags.get(key) != value}
        if changed:
            self.client.log_batch(self.id, tags=[RunTag(*item) for item in changed.items()], synchronous=True)
            self.tags |= changed

    def _copy_parameters_and_tags(self, wanted: RunRecord, parent_id: str | None) -> None:
        parameters = texts(wanted.parameters)
        if new := [Param(key, value) for key, value in parameters.items() if key not in self._parameters]:
            self.client.log_batch(self.id, params=new, synchronous=True)
            self._parameters = parameters | self._parameters
        tags = {key: value for key, value in texts(wanted.tags).items() if value != "null"}
        # A parameter cannot change, but workers and cadences may differ when a stage is taken up again.
        tags |= {f"now.{key}": value for key, value in parameters.items() if value != self._parameters[key]}
        if parent_id:  # a stage that gains a sweep becomes one of its trials
            tags |= {PARENT_TAG: parent_id, _NAME_TAG: short_text(wanted.name)}
        self.set_tags(tags)
        for key in self.tags.keys() - tags.keys():
            if key in _OPTIONAL_TAGS or key.startswith("now."):
                self._delete_tag(key)

    def _delete_tag(self, key: str) -> None:
        self.client.delete_tag(self.id, key)
        del self.tags[key]

    def _copy_journal(self, folder: str, score_prefix: str) -> None:
        """Log the journal's metrics that MLflow lacks, and bookmark the segments that have been copied."""
        segments = journal.segments(folder)
        bookmark = self.tags.get(_JOURNAL_TAG, "0")
        done = int(bookmark.split()[0])
        if _bookmark(segments[:done]) != bookmark:  # a segment arrived late, or this is the first look
            done = 0
        if done and not self.active_until:
            done -= 1  # for the time of the last step
        fresh: dict[tuple[str, int], Metric] = {}
        for count, segment in enumerate(segments[done:], done + 1):
            for record in journal.read_segment(segment):
                self.active_until = max(self.active_until, round(1000 * record.time))
                for name, value in record.metrics.items():
                    is_score = wording.is_score(name) and name != "train/loss"
                    key = valid_name(score_prefix + name if is_score else name)
                    if record.step not in self._steps_of(key):
                        metric = Metric(key, float(value), round(1000 * record.time), record.step)
                        fresh.setdefault((key, record.step), metric)
            if len(fresh) >= 5 * _BATCH or count == len(segments):
                self._log(fresh.values())
                fresh.clear()
                self.set_tags({_JOURNAL_TAG: _bookmark(segments[:count])})

    def _copy_results(self, results: Mapping[str, float], *, next_step: bool, first_step: int = 0) -> None:
        """Make MLflow's latest values the summary's, where the journal has not.

        A sweep's own run has its winner's results, one step on for each new winner. A trial may have been scored
        again at its last step, on other data of the same name.
        """
        now, changed = round(1000 * time.time()), []
        for name, value in results.items():
            key = valid_name(name)
            if math.isfinite(value) and not math.isclose(self._latest.get(key, math.nan), value, rel_tol=1e-4):
                changed.append(Metric(key, float(value), now, max(first_step, self._step_for(key, next_step))))
        self._log(changed)

    def _step_for(self, key: str, next_step: bool) -> int:
        """Return the step at which a new value becomes the metric's latest."""
        steps = self._steps_of(key)
        return len(steps) if next_step else max(steps, default=0)

    def _steps_of(self, key: str) -> set[int]:
        if key not in self.steps:
            history = self.client.get_metric_history(self.id, key) if key in self._latest else ()
            self.steps[key] = {metric.step for metric in history}
        return self.steps[key]

    def _log(self, metrics: Iterable[Metric]) -> None:
        # MLflow drops a row that it already has, so a batch whose answer was lost can be sent again.
        waiting = list(metrics)
        for start in range(0, len(waiting), _BATCH):
            batch = waiting[start : start + _BATCH]
            try:
                self.client.log_batch(self.id, metrics=batch, synchronous=True)
            except Exception:
                for metric in batch:  # it may have arrived, so ask again which steps are there
                    self.steps.pop(metric.key, None)
                raise
            if len(batch) == _BATCH:  # a server that is catching up is worth waiting for
                self.answer(busy=0)
            for metric in batch:
                self.steps[metric.key].add(metric.step)
                self._latest[metric.key] = metric.value

    def _restrict_artifacts(self, source: str) -> None:
        """Where the run's artifacts lie on this machine, close their folder to those who cannot read `source`."""
        if self._artifact_uri.startswith(("/", "file:")):
            folder = local_file_uri_to_path(self._artifact_uri)
            storage.make_folder(folder, storage.readers_of([source], folder))

    def _attach(self, name: str, data: bytes) -> None:
        tag = f"vitrail.copied.{name}"
        if self.tags.get(tag) != _digest(data):
            self._upload({name: data})
            self.set_tags({tag: _digest(data)})

    def _upload(self, files: Mapping[str, bytes], under: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
                with uploading(len(data), self.answer):
                    self.client.log_artifact(self.id, str(Path(folder, name)), under)
