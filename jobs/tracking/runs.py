"""One pass of the mirror: find or create each run that the output stands for, and fill in what it lacks.

All that records how far the copy has come lies in MLflow itself, so a pass may die anywhere and be made again.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
from mlflow import MlflowClient
from mlflow.entities import Run

from vitrail.jobs.output import trial_file
from vitrail.jobs.output.summary import entries, trial_folder
from vitrail.jobs.tracking.client import experiment_id, open_client, short_text
from vitrail.jobs.tracking.layout import Wanted, wanted_runs
from vitrail.jobs.tracking.logged_model import log_model
from vitrail.jobs.tracking.run_copy import PARENT_TAG, RunCopy

_JOB_TAG, _KEY_TAG = "vitrail.job", "vitrail.key"


class Runs:
    def __init__(self, output: str, uri: str, experiment: str, answer: Callable[..., None]) -> None:
        self._output, self._uri, self._experiment, self._answer = output, uri, experiment, answer
        self._client: MlflowClient | None = None
        self._experiment_id: str | None = None  # None: look again at what MLflow holds
        self._copies: dict[str, RunCopy] = {}
        self._trials: dict[str, dict[str, Any]] = {}
        self._seen: dict[str, Any] = {}

    def update(self, summary: Mapping[str, Any]) -> None:
        try:
            self._update(summary)
        except Exception:
            self._experiment_id = None  # a call that seemed to fail may have arrived
            raise

    def _update(self, summary: Mapping[str, Any]) -> None:
        client = self._client = self._client or open_client(self._uri)
        experiment = self._experiment_id = self._experiment_id or self._survey(client, summary["id"])
        if summary.get("mlflow_experiment_id") != experiment:
            self._answer(experiment=experiment)
        self._forget_changed_trials(summary)
        wanted = wanted_runs(self._output, summary, self._trial_in)
        for run in wanted:
            if run.key not in self._copies:
                self._copies[run.key] = self._create(client, experiment, summary["id"], run)
            if run.noted_id != self._copies[run.key].id:
                self._answer(run=[self._copies[run.key].id, run.stage, run.noted_folder])
        for key in self._copies.keys() - {run.key for run in wanted}:
            if self._copies[key].status == "RUNNING":  # its driver died, and the job has changed since
                self._copies[key].set_status("KILLED")
        # Children first, so that a finished job has all its results. One run's trouble does not hold up the rest.
        errors: list[Exception] = []
        for run in reversed(wanted):
            copy, parent = self._copies[run.key], self._copies.get(run.parent or "")
            with _put_off(errors):
                copy.update(run, parent.id if parent else None)
            if parent:
                parent.active_until = max(parent.active_until, copy.active_until)
        for run in reversed(wanted):
            with _put_off(errors):
                copy = self._copies[run.key]
                copy.attach(run.files)
                copy.attach_breakdowns(run.breakdowns)
                if run.log_model:
                    log_model(copy, run, self._answer)
                if run.register and (version := copy.tags.get("vitrail.registered")) != run.noted_version:
                    self._answer(registered=[version, run.noted_folder])
        if errors:
            raise errors[0]

    def _survey(self, client: MlflowClient, job: str) -> str:
        experiment = experiment_id(client, self._experiment)
        known, self._copies = self._copies, {}
        for run in _search(client, experiment, job):
            key = run.data.tags[_KEY_TAG]
            if key not in self._copies:
                same = key in known and known[key].id == run.info.run_id
                self._copies[key] = RunCopy(client, run, known[key].steps if same else None)
        return experiment

    def _create(self, client: MlflowClient, experiment: str, job: str, run: Wanted) -> RunCopy:
        tags = {_JOB_TAG: job, _KEY_TAG: run.key, "mlflow.source.name": "vitrail", "mlflow.source.type": "JOB"}
        if run.parent:
            tags[PARENT_TAG] = self._copies[run.parent].id
        started = round(1000 * run.started) if run.started else None
        return RunCopy(client, client.create_run(experiment, started, tags, short_text(run.name)))

    def _trial_in(self, folder: str) -> dict[str, Any]:
        if folder not in self._trials:
            self._trials[folder] = trial_file.read(folder)
        return self._trials[folder]

    def _forget_changed_trials(self, summary: Mapping[str, Any]) -> None:
        """trial.json is rewritten only as a trial is taken up or ends, which shows in the summary."""
        for entry in entries(summary):
            state = (entry["status"], entry.get("reused"))
            if entry.get("folder") and self._seen.get(entry["folder"]) != state:
                self._seen[entry["folder"]] = state
                self._trials.pop(trial_folder(self._output, entry), None)


@contextmanager
def _put_off(errors: list[Exception]) -> Iterator[None]:
    """Keep an error for later, unless the server is out of reach: then each further call would wait in vain."""
    try:
        yield
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, requests.ConnectionError | requests.Timeout):
            raise
        errors.append(error)


def _search(client: MlflowClient, experiment: str, job: str) -> Iterator[Run]:
    token = None
    while True:
        page = client.search_runs([experiment], f"tags.`{_JOB_TAG}` = '{job}'", page_token=token)
        yield from page
        if not (token := page.token):
            return
