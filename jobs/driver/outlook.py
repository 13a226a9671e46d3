"""Predicts whether `run` would reuse, resume or restart each trial, from the output folder. No trial is touched."""

from vitrail.cluster import storage
from vitrail.jobs.driver import extension
from vitrail.jobs.driver.folders import StageFolders, remaining
from vitrail.jobs.driver.placement import place, record_results, winner
from vitrail.jobs.output import scores
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Results, Trial
from vitrail.jobs.task import Task
from vitrail.model.training import checkpoint_store

Outlook = dict[str, str]  # `action`: new, reuse, score, resume, extend, restart or refuse; and a `reason` for people


def outlook(job: Job, assets: Assets, trials: dict[str, list[Trial]]) -> dict[tuple[str, str], Outlook]:
    """Return what `run` would do with each trial, and why, by stage name and trial label.

    Where a stage has made its dataset, the later stages of `trials` are brought up to date with it.
    """
    outlooks: dict[tuple[str, str], Outlook] = {}
    results: Results = {}
    for name in list(trials):
        stage, folders = job.stages[name], StageFolders(job.output, name)
        for trial in trials[name]:  # unless the weights that it follows turn out to be there
            waits = trial.needs and folders.has_label(trial.label)
            earlier = " and ".join(dict.fromkeys(followed.stage for followed in trial.needs))
            reason = f"starts over, after {earlier}" if waits else "new"
            outlooks[name, trial.label] = {"action": "restart" if waits else "new", "reason": reason}
        ready = place(trials[name], results, folders, refuse=False)
        for trial, task, identity in ready:
            changes, is_unfinished = folders.changes(trial, identity)
            outlooks[name, trial.label] = _outlook_of(task, folders, list(changes), is_unfinished, name)
            start = extension.start(task.folder, identity, folders.other_runs(trial, identity, task.folder))
            if start and outlooks[name, trial.label]["action"] in ("new", "resume", "restart"):
                reason = f"goes on from step {start[1].step:,} of {start[0]}"
                outlooks[name, trial.label] = {"action": "extend", "reason": reason}
        done = [
            (trial, task) for trial, task, _ in ready if remaining(task) is None and not folders.divergence(task.folder)
        ]
        if stage.select and ready and ready[0][0].swept:
            diverged = [task for _, task, _ in ready if folders.divergence(task.folder)]
            is_decided = done and len(done) + len(diverged) == len(ready)
            metrics = [scores.stored(task)[0] for _, task in done]
            done = [done[winner(stage.select, done[0][1], metrics)]] if is_decided else []
        else:
            done = [(trial, task) for trial, task, _ in ready if task.training or (trial, task) in done]
        record_results(job, assets, trials, results, done)
    return outlooks


def _outlook_of(task: Task, folders: StageFolders, changes: list[str], is_unfinished: bool, stage: str) -> Outlook:
    if folders.divergence(task.folder):
        return {"action": "reuse", "reason": "diverged, and would again"}
    work_left = remaining(task)
    if not work_left:
        return {"action": "reuse", "reason": "reused"}
    if not work_left.training and (task.training or scores.stored(task)[0]):
        names = dict.fromkeys(query.name for scoring in work_left.scorings for query in scoring.queries)
        return {"action": "score", "reason": f"reused; {', '.join(names)} to do"}
    if commit := checkpoint_store.latest(storage.join(task.folder, "checkpoints")):
        return {"action": "resume", "reason": f"resumes after step {commit.step:,}"}
    if storage.exists(task.folder):
        return {"action": "resume", "reason": "goes on"}
    changed = f"{', '.join(changes[:3])}{', ...' if len(changes) > 3 else ''} changed"
    if is_unfinished:
        return {"action": "refuse", "reason": f"unfinished, and {changed}: undo that, or give --restart {stage}"}
    return {"action": "restart", "reason": f"starts over: {changed}"} if changes else {"action": "new", "reason": "new"}
