"""One pass of the mirror: find or create each run that the output stands for, and fill in what it lacks.

All that records how far the copy has come lies in MLflow itself, so a pass may die anywhere and be made again.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
from mlflow import MlflowClient
from mlflow.entities import Run

from vitrail.errors import Outage
from vitrail.jobs.output import report_files, trial_file
from vitrail.jobs.output.mlflow_store import uses_unity_catalog
from vitrail.jobs.output.summary import entries, trial_folder
from vitrail.jobs.tracking import origin
from vitrail.jobs.tracking.client import every, experiment_id, open_client, short_text
from vitrail.jobs.tracking.layout import RunRecord, wanted_runs
from vitrail.jobs.tracking.logged_model import log_model
from vitrail.jobs.tracking.run_copy import JOB_TAG, KEY_TAG, PARENT_TAG, SUPERSEDED_TAG, RunCopy


class Runs:
    """All the MLflow runs of one output. `answer` sends a message to the parent process."""

    def __init__(self, output: str, uri: str, experiment: str, answer: Callable[..., None]) -> None:
        self._output, self._uri, self._experiment, self._answer = output, uri, experiment, answer
        self._client: MlflowClient | None = None
        self._experiment_id: str | None = None  # None: look again at what MLflow holds
        self._job = ""  # the output's id
        self._is_in_doubt = False  # a request that was given up may still be carried out
        self._copies: dict[str, RunCopy] = {}
        self._trials: dict[str, dict[str, Any]] = {}
        self._trial_states: dict[str, Any] = {}

    def update(self, summary: Mapping[str, Any]) -> None:
        """Make one pass for this summary. After a failure, the next pass reads afresh what MLflow holds."""
        if self._is_in_doubt and summary["status"] != "running":
            self._experiment_id, self._is_in_doubt = None, False
        try:
            self._update(summary)
        except Exception:
            self._experiment_id, self._is_in_doubt = None, True
            raise

    def _update(self, summary: Mapping[str, Any]) -> None:
        client = self._client = self._client or open_client(self._uri)
        experiment = self._experiment_id = self._experiment_id or self._survey(client, summary["id"])
        if summary.get("mlflow_experiment_id") != experiment:
            self._answer(experiment=experiment)
        self._forget_changed_trials(summary)
        wanted = wanted_runs(self._output, {**summary, "id": self._job}, self._trial_in)
        for run in wanted:
            if run.key not in self._copies:
                self._copies[run.key] = self._create(client, experiment, run)
            if run.noted_id != self._copies[run.key].id:
                self._answer(run=[self._copies[run.key].id, run.stage, run.noted_folder])
        self._copies[self._job].set_tags(origin.tags(self._output))
        for key in self._copies.keys() - {run.key for run in wanted}:
            if self._copies[key].status == "RUNNING":  # its driver died, and the job has changed since
                self._copies[key].set_status("KILLED")
            if _is_settled(summary, self._copies[key]):
                self._copies[key].mark_superseded()
        # Children first, so that a finished job has all its results. One run's trouble does not hold up the rest.
        errors: list[Exception] = []
        for run in reversed(wanted):
            copy, parent = self._copies[run.key], self._copies.get(run.parent or "")
            with _deferring_errors(errors):
                copy.update(run, parent.id if parent else None)
                if run.status == "FINISHED" or (run.status != "RUNNING" and not run.folder):
                    copy.withdraw_old_scores(run)
            if parent:
                parent.active_until = max(parent.active_until, copy.active_until)
        for run in reversed(wanted):
            with _deferring_errors(errors):
                copy = self._copies[run.key]
                copy.attach(run.files)
                copy.attach_breakdowns(run.breakdowns)
                if run.log_model:
                    log_model(copy, run, uses_unity_catalog(self._uri))
                if run.register and (version := copy.tags.get("vitrail.registered")) != run.noted_version:
                    self._answer(registered=[version, run.noted_folder])
        with _deferring_errors(errors):
            stamp = None if summary["status"] == "running" else report_files.stamp_for(summary)
            has_superseded_runs = any(SUPERSEDED_TAG in copy.tags for copy in self._copies.values())
            self._copies[self._job].attach_report(self._output, stamp, has_superseded_runs)
        if errors:
            raise errors[0]

    def _survey(self, client: MlflowClient, job: str) -> str:
        """Load the job's existing runs, under a new job id if the output is a copy, and return the experiment's id."""
        experiment = experiment_id(client, self._experiment)
        job = self._job or job
        existing = _search(client, experiment, job)
        while job in existing and (original := origin.original_of(self._output, job, existing[job].data.tags)):
            job = origin.id_of_copy(self._output, job)
            self._answer(copy=[job, original])
            existing = _search(client, experiment, job)
        steps = {copy.id: copy.steps for copy in self._copies.values()}
        self._job = job
        self._copies = {
            key: RunCopy(client, run, self._answer, steps.get(run.info.run_id)) for key, run in existing.items()
        }
        return experiment

    def _create(self, client: MlflowClient, experiment: str, run: RunRecord) -> RunCopy:
        tags = {JOB_TAG: self._job, KEY_TAG: run.key, "mlflow.source.name": "vitrail", "mlflow.source.type": "JOB"}
        tags |= {PARENT_TAG: self._copies[run.parent].id} if run.parent else origin.tags(self._output)
        started = round(1000 * run.started) if run.started else None
        return RunCopy(client, client.create_run(experiment, started, tags, short_text(run.name)), self._answer)

    def _trial_in(self, folder: str) -> dict[str, Any]:
        if folder not in self._trials:
            self._trials[folder] = trial_file.read(folder)
        return self._trials[folder]

    def _forget_changed_trials(self, summary: Mapping[str, Any]) -> None:
        """trial.json is rewritten only as a trial is taken up or ends, which shows in the summary."""
        for entry in entries(summary):
            state = (entry["status"], entry.get("reused"))
            if entry.get("folder") and self._trial_states.get(entry["folder"]) != state:
                self._trial_states[entry["folder"]] = state
                self._trials.pop(trial_folder(self._output, entry), None)


def _is_settled(summary: Mapping[str, Any], copy: RunCopy) -> bool:
    """Return whether a run that the summary does not list is past being taken up by the running job."""
    folder = copy.tags.get("vitrail.folder")  # a trial's is stages/<stage>/<n>, and a sweep's key is <job>/<stage>
    name = (folder.rpartition("/")[0] if folder else copy.tags[KEY_TAG]).rpartition("/")[2]
    stage = summary["stages"].get(name)
    return summary["status"] != "running" or stage is None or stage["status"] == "finished"


@contextmanager
def _deferring_errors(errors: list[Exception]) -> Iterator[None]:
    """Keep an error for later, unless the server or the output is out of reach: each further call would wait too."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error.__context__
        if isinstance(error, Outage) or isinstance(cause, requests.ConnectionError | requests.Timeout):
            raise
        errors.append(error)


def _search(client: MlflowClient, experiment: str, job: str) -> dict[str, Run]:
    """Return a job's runs by key. A request to create one may arrive after its repeat: that empty run is deleted."""
    runs = list(every(client.search_runs, [experiment], f"tags.`{JOB_TAG}` = '{job}'"))
    parents = {run.data.tags.get(PARENT_TAG) for run in runs}

    def usage(run: Run) -> tuple[bool, int]:
        return run.info.run_id in parents, len(run.data.metrics) + len(run.data.params)

    by_key: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: (*usage(run), len(run.data.tags)), reverse=True):
        key = run.data.tags[KEY_TAG]
        if key not in by_key:
            by_key[key] = run
        elif not any(usage(run)):
            client.delete_run(run.info.run_id)
    return by_key
