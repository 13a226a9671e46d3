"""The driver: it checks a job, then takes its stages in order, reusing what is finished and resuming the rest."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import Outage, RunError, UserError, nearest
from vitrail.jobs.driver.changed_defaults import warn_of_changed_defaults
from vitrail.jobs.driver.executor import Executor, RayExecutor
from vitrail.jobs.driver.folders import StageFolders, remaining, weights_of
from vitrail.jobs.driver.goodput import Goodput
from vitrail.jobs.driver.placement import is_finite, place, record_results, winner
from vitrail.jobs.driver.progress import ProgressDisplay
from vitrail.jobs.driver.scheduler import Scheduler
from vitrail.jobs.driver.stopping import Stop, Stopped
from vitrail.jobs.driver.supervisor import Supervisor
from vitrail.jobs.output import best_file, breakdown, journal, lease, privacy, saved_job, scores
from vitrail.jobs.output import summary as summary_file
from vitrail.jobs.output.mlflow_store import client_problem, tracking_uri
from vitrail.jobs.output.summary import Entry, Summary, entries, pending
from vitrail.jobs.output.uptime import Uptime, figures
from vitrail.jobs.preflight.before_run import check_nodes
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import Job, SweptStage, dump_job
from vitrail.jobs.settings.trials import Results, Trial, resolve
from vitrail.jobs.task import Diverged, Progress, Task
from vitrail.jobs.tracking.mirror import mirrored
from vitrail.model.weights.store import CARD_FILE, adaptation_notes, update_card

logger = logging.getLogger(__name__)

_OF_THE_WINNER = "metrics", "weights", "steps", "best_step", "last_step", "predictions"


def run_job(
    job: Job,
    *,
    address: str | None = None,
    restart: Sequence[str] = (),
    on_status: Callable[[dict[str, Any]], None] | None = None,
    executor: Executor | None = None,
    tracked: bool = True,
) -> dict[str, Any]:
    """Run or resume a job, on Ray at `address` or else on `executor`, and return its summary."""
    for name in restart:
        if name not in job.stages:
            raise UserError(f"--restart: the job has no stage `{name}`. {nearest(name, job.stages)}")
    stop, uri = Stop(), tracking_uri(job.tracking.uri)
    if tracked and (problem := client_problem(uri)):
        raise UserError(f"tracking.uri: {problem}.")
    with ExitStack() as stack:
        try:
            if not storage.is_remote(job.output):  # a store's refusals are for the lease to explain
                summary_file.read(job.output)  # leave nothing beside another program's summary
            stack.enter_context(lease.hold(job.output, stop.supersede))
        except Outage:
            raise
        except OSError as error:
            raise UserError(storage.redact(f"output: cannot write to {job.output}: {error}")) from None
        if not executor:
            ray = ExitStack()
            executor = RayExecutor(job, address, ray)
            stack.enter_context(executor.preparing_workers())
            stack.enter_context(ray)
        scheduler = stack.enter_context(closing(Scheduler(job, executor, stop)))
        assets = Assets(job, executor.start_ray)
        trials = resolve(job, assets)
        warn_of_changed_defaults(job, trials)
        assets.pin()
        job_file = saved_job.save(job.output, dump_job(job), summary_file.read(job.output), job.file)
        kinds = {name: stage.kind for name, stage in job.stages.items()}
        signals = stack.enter_context(ExitStack())
        signals.enter_context(stop.on_signals())  # before the summary says that the job is running
        summary = Summary.begin(job.output, job.name, kinds, uri, job.tracking.experiment, job_file)
        summary.is_ours = lambda: not stop.superseded
        with (
            mirrored(summary, uri, job.tracking.experiment) if tracked else nullcontext(),
            ProgressDisplay(summary, on_status) as display,
            signals,
        ):
            try:
                _Run(job, assets, trials, summary, scheduler, display).run(restart)
            except BaseException as error:
                with suppress(OSError):  # such as the full disk that is being reported
                    _record_failure(summary, error)
                raise
            with summary.edit() as content:
                content["status"] = "finished"
    return summary.snapshot()


def _record_failure(summary: Summary, error: BaseException) -> None:
    if isinstance(error, Stopped | KeyboardInterrupt):
        summary.mark_stopped()
        return
    with summary.edit() as content:
        for entry in [content, *entries(content)]:
            if entry["status"] == "running":
                entry.update(status="failed", error=storage.redact(str(error)))


@dataclass(frozen=True)
class _Placed:
    """A trial with its folder and source filled in, and its part of the summary."""

    trial: Trial
    task: Task
    entry: Entry


def _in_turns(trials: Sequence[_Placed]) -> list[list[_Placed]]:
    """Split trials into turns, so that one trial computes shared features before the others that need them run."""
    first, later = [], []
    computed = set()
    for placed in trials:
        task, architecture = placed.task, placed.task.card.architecture
        has_noise = architecture.dropout or architecture.stochastic_depth or architecture.patch_dropout
        is_random = task.training and (task.training.sampler.spec.is_random or has_noise)
        shares = task.only_needs_features or any(scoring.shares_embeddings for scoring in task.scorings)
        if task.source and shares and not is_random:
            names = [dataset.name for dataset in task.datasets]
            features = (task.source.digest, architecture.resolution, architecture.pool, task.card.cropping, *names)
            if features in computed:
                later.append(placed)
                continue
            computed.add(features)
        first.append(placed)
    return [turn for turn in (first, later) if turn]


def _not_finite(task: Task) -> str | None:
    """Return the message for a task that has a final score which is no number."""
    names = [name for name, score in scores.stored(task)[0].items() if not is_finite(score)]
    if not names:
        return None
    remedy = "A lower optimizer.lr or more optimizer.warmup_steps often helps."
    return f"{names[0]} is not finite. " + (remedy if task.training else "The weights that it scores are broken.")


def _reached(task: Task) -> Entry:
    """Return the summary's field for how far a failed trial had trained."""
    return {"last_step": journal.last_step(task.folder)} if task.training else {}


def _discard_results(folder: str) -> None:
    """Remove what a trial has just saved. The weights go first, since they are what marks it as trained."""
    storage.remove(storage.join(folder, "weights", CARD_FILE))
    for name in ("weights", "scores", breakdown.FOLDER, "predictions", best_file.FILE):
        storage.remove(storage.join(folder, name))


class _Run:
    """One pass over a job's stages, which runs their trials and keeps the summary up to date."""

    def __init__(
        self,
        job: Job,
        assets: Assets,
        trials: dict[str, list[Trial]],
        summary: Summary,
        scheduler: Scheduler,
        display: ProgressDisplay,
    ) -> None:
        self._job, self._assets, self._trials, self._summary = job, assets, trials, summary
        self._scheduler, self._display = scheduler, display
        self._results: Results = {}
        self._checked = False

    def run(self, restart: Sequence[str]) -> None:
        for name, stage in self._job.stages.items():
            folders = StageFolders(self._job.output, name)
            placed_trials = self._place(stage, folders, name in restart)
            unfinished = []
            for placed in placed_trials:
                if placed.trial.swept and (message := folders.divergence(placed.task.folder)):
                    self._update(placed, status="failed", reused=True, error=message, **_reached(placed.task))
                elif remaining(placed.task) is not None:
                    unfinished.append(placed)
                elif message := _not_finite(placed.task):
                    self._fail(placed, folders, message)
                else:
                    logger.info("%s: reused.", placed.trial.title)
                    self._finish(placed, folders, reused=True)
            for turn in _in_turns(unfinished):
                self._check_cluster(name)
                work = [(placed.trial.request, functools.partial(self._perform, placed, folders)) for placed in turn]
                self._scheduler.run(work, self._display.tick)
            self._conclude(stage, placed_trials)

    def _place(self, stage: SweptStage, folders: StageFolders, restart: bool) -> list[_Placed]:
        ready = place(self._trials[stage.name], self._results, folders, restart=restart)
        for trial, task, identity in ready:
            folders.describe(trial, task, identity)
        trials, tasks, _ = zip(*ready, strict=True)
        datasets = (dataset for task in tasks for dataset in task.datasets)
        privacy.restrict_copies(storage.join(self._job.output, "stages", stage.name), datasets)
        with self._summary.edit() as content:
            stage_entry = content["stages"][stage.name]
            trial_entries = [stage_entry]
            if any(trial.swept for trial in trials):
                trial_entries = stage_entry["trials"] = [
                    pending(kind=stage.kind, label=t.label, settings=t.swept) for t in trials
                ]
            for entry, task in zip(trial_entries, tasks, strict=True):
                entry.update(folder=task.folder, **({"steps": task.steps} if task.training else {}))
                entry.update(figures([Uptime.read(task.folder)]))
            stage_entry["status"] = "running"
        return [_Placed(*fields) for fields in zip(trials, tasks, trial_entries, strict=True)]

    def _check_cluster(self, stage: str) -> None:
        """Before the first worker starts, see that the cluster can hold the later stages too."""
        if not self._checked:
            self._checked = True
            names = list(self._trials)
            later = [trial.request for name in names[names.index(stage) :] for trial in self._trials[name]]
            self._scheduler.check(later)
            check_nodes(later)

    def _perform(self, placed: _Placed, folders: StageFolders, supervisor: Supervisor, groups: int) -> None:
        """Take one trial through its training and scoring, and record how it ended."""
        trial, task = placed.trial, replace(placed.task, features_folder=storage.join(self._job.output, "features"))
        trained_before = bool(task.training and weights_of(task.folder))
        if not trained_before and Uptime.read(task.folder) is None:  # until now it has only waited for its turn
            folders.note(task.folder, started=time.time())
        self._update(placed, status="running")
        if not trained_before:
            folders.extend(trial, task.folder)
        if task.source and not trained_before:
            for level, note in adaptation_notes(task.source, task.card.architecture, task.new_head):
                logger.log(level, "%s: %s", trial.title, note)
            for note in task.training.objective.notes(task.source.card) if task.training else ():
                logger.warning("%s: %s", trial.title, note)
        try:
            with (
                Goodput(task, trained_before, lambda fields: self._update(placed, **fields)) as goodput,
                self._display.following(trial.title, task.folder) as show,
            ):

                def hear(progress: Progress) -> None:
                    show(progress)
                    goodput.hear(progress)
                    if progress.flops_per_image:
                        folders.note_flops(trial, task.folder, progress.flops_per_image)

                supervisor.perform(trial.title, trial.request, lambda: remaining(task), hear, goodput.restarted, groups)
            if message := _not_finite(task):
                if task.training and not trained_before:
                    _discard_results(task.folder)
                raise Diverged(message)
        except Diverged as error:
            self._fail(placed, folders, str(error))
        except Stopped:
            self._update(placed, status="pending", stopped=True)
            raise
        else:
            self._finish(placed, folders, reused=trained_before)

    def _fail(self, placed: _Placed, folders: StageFolders, message: str) -> None:
        """Record that a trial has diverged. That ends the job, unless the trial is one of a sweep."""
        folders.note(placed.task.folder, diverged=message)
        self._update(placed, **_reached(placed.task))
        if not placed.trial.swept:
            raise Diverged(f"{placed.trial.title}: {message}") from None
        logger.warning("%s: %s", placed.trial.title, message)
        self._update(placed, status="failed", error=message)

    def _finish(self, placed: _Placed, folders: StageFolders, reused: bool) -> None:
        folders.note_flops(placed.trial, placed.task.folder)
        breakdowns = scores.breakdowns(placed.task)
        locations: Entry = {"breakdowns": breakdowns} if breakdowns else {}
        if placed.task.training and (location := weights_of(placed.task.folder)):
            locations["weights"] = location
            update_card(location, placed.task.card)  # `eval_resize` may have changed since they were saved
        if files := placed.task.predictions:
            self._update(placed, predictions=files)
        self._update(
            placed,
            **best_file.read(placed.task.folder),
            status="finished",
            reused=reused,
            metrics=scores.stored(placed.task)[0],
            **locations,
        )

    def _update(self, placed: _Placed, **fields: Any) -> None:
        with self._summary.edit():
            placed.entry.update(fields)

    def _conclude(self, stage: SweptStage, trials: list[_Placed]) -> None:
        """Pick a sweep's winner, and note whose results the later stages take."""
        finished = [placed for placed in trials if placed.entry["status"] == "finished"]
        if not finished:
            raise RunError(f"{stage.name}: every trial diverged. The first: {trials[0].entry['error']}")
        if trials[0].trial.swept:
            result = {"status": "finished", "reused": all(placed.entry["reused"] for placed in trials)}
            result |= figures(Uptime.read(placed.task.folder) for placed in trials)
            if select := stage.select:
                finished = [
                    finished[winner(select, finished[0].task, [placed.entry["metrics"] for placed in finished])]
                ]
                winning_entry = finished[0].entry
                if select not in winning_entry["metrics"]:
                    raise UserError(f"stages.{stage.name}.select: no trial has a score for `{select}`. Choose another.")
                result |= {key: winning_entry[key] for key in _OF_THE_WINNER if key in winning_entry} | {
                    "selected": winning_entry["label"]
                }
                logger.info(
                    "%s: selected %s, with %s %.4f.",
                    stage.name,
                    winning_entry["label"],
                    select,
                    winning_entry["metrics"][select],
                )
            with self._summary.edit() as content:
                content["stages"][stage.name].update(result)
        made = [(placed.trial, placed.task) for placed in finished]
        record_results(self._job, self._assets, self._trials, self._results, made)
