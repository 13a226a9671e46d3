"""What `run` would do with each trial, going by the output folder. Nothing is written."""

from vitrail.cluster import storage
from vitrail.jobs.driver import extension
from vitrail.jobs.driver.folders import StageFolders, remaining, weights_of
from vitrail.jobs.driver.placement import Results, place, winner
from vitrail.jobs.output import scores
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Trial
from vitrail.jobs.task import Task
from vitrail.model.training import checkpoint_store
from vitrail.model.weights.store import open_weights

Outlook = dict[str, str]  # `action`: new, reuse, score, resume, extend, restart or refuse; and a `reason` for people


def outlook(job: Job, trials: dict[str, list[Trial]]) -> dict[tuple[str, str], Outlook]:
    """By stage and label."""
    found: dict[tuple[str, str], Outlook] = {}
    results: Results = {}
    for name, stage in job.stages.items():
        folders = StageFolders(job.output, name)
        for trial in trials[name]:  # unless the weights that it follows turn out to be there
            waits = trial.follows and folders.has_label(trial.label)
            earlier = " and ".join(dict.fromkeys(each.stage for each in trial.follows.values()))
            reason = f"starts over, after {earlier}" if waits else "new"
            found[name, trial.label] = {"action": "restart" if waits else "new", "reason": reason}
        ready = place(trials[name], results, folders, refuse=False)
        for trial, task, identity in ready:
            changes, is_unfinished = folders.changes(trial, identity)
            found[name, trial.label] = _of(task, folders, list(changes), is_unfinished, name)
            start = extension.start(task.folder, identity, folders.other_runs(trial, identity, task.folder))
            if start and found[name, trial.label]["action"] in ("new", "resume", "restart"):
                reason = f"goes on from step {start[1].step:,} of {start[0]}"
                found[name, trial.label] = {"action": "extend", "reason": reason}
        done = [
            (trial, task) for trial, task, _ in ready if remaining(task) is None and not folders.divergence(task.folder)
        ]
        if stage.select and ready and ready[0][0].swept:
            is_decided = done and len(done) + sum(bool(folders.divergence(t.folder)) for _, t, _ in ready) == len(ready)
            metrics = [scores.stored(task)[0] for _, task in done]
            done = [done[winner(stage.select, done[0][1], metrics)]] if is_decided else []
        else:
            done = [(trial, task) for trial, task, _ in ready]
        results |= {
            trial: open_weights(at) for trial, task in done if task.training and (at := weights_of(task.folder))
        }
    return found


def _of(task: Task, folders: StageFolders, changes: list[str], is_unfinished: bool, stage: str) -> Outlook:
    if folders.divergence(task.folder):
        return {"action": "reuse", "reason": "diverged, and would again"}
    if not (left := remaining(task)):
        return {"action": "reuse", "reason": "reused"}
    if not left.training and (task.training or scores.stored(task)[0]):
        names = dict.fromkeys(query.name for scoring in left.scorings for query in scoring.queries)
        return {"action": "score", "reason": f"reused; {', '.join(names)} to do"}
    if commit := checkpoint_store.latest(storage.join(task.folder, "checkpoints")):
        return {"action": "resume", "reason": f"resumes after step {commit.step:,}"}
    if storage.exists(task.folder):
        return {"action": "resume", "reason": "goes on"}
    changed = f"{', '.join(changes[:3])}{', ...' * (len(changes) > 3)} changed"
    if is_unfinished:
        return {"action": "refuse", "reason": f"unfinished, and {changed}: undo that, or give --restart {stage}"}
    return {"action": "restart", "reason": f"starts over: {changed}"} if changes else {"action": "new", "reason": "new"}
