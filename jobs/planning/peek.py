"""Any step's batch, with no cluster: it is a pure function of the job and the step."""

from contextlib import closing

from vitrail.cluster import storage
from vitrail.errors import UserError, nearest
from vitrail.jobs.output import drawings, privacy
from vitrail.jobs.settings.trials import Trial
from vitrail.jobs.task import Task

MOST_DRAWN = 1024


def choose(trials: dict[str, list[Trial]], stage: str | None, label: str | None, step: int, draws: bool) -> Trial:
    """Return the named stage's trial, by default the first that trains, if it has this step.

    A trial that awaits a `curate` stage has no batches yet. Its images can be drawn all the same, as an example.
    """
    training = [name for name, stage_trials in trials.items() if stage_trials[0].task.training]
    stage = stage or next(iter(training), "")
    if stage not in training:
        raise UserError(f"--stage: the job has no pretrain or finetune stage `{stage}`. {nearest(stage, training)}")
    matching = [trial for trial in trials[stage] if label in (None, trial.label)]
    if not matching:
        raise UserError(
            f"--trial: {stage} has no trial `{label}`. {nearest(label or '', (t.label for t in trials[stage]))}"
        )
    trial = matching[0]
    can_draw = all(trials[name][0].settings.only_leaves_out for name in trial.awaits)
    if trial.awaits and not (draws and can_draw):
        remedy = "Run the job first, or add --png to see an example" if can_draw else "Run the job first"
        raise UserError(f"The batches of {stage} are not known until {' and '.join(trial.awaits)} has run. {remedy}.")
    if step > trial.task.steps:
        raise UserError(f"--step {step}: {stage} has steps 1 to {trial.task.steps}.")
    return trial


def save_picture(task: Task, step: int, path: str) -> None:
    """Draw a step's batch in a file, for no more readers than its images have."""
    assert task.training
    location = storage.resolve(path)
    drawings.check_free(location)
    drawings.save(location, draw(task, step), privacy.readers_of(task.training.sampler.datasets, location))


def draw(task: Task, step: int) -> bytes:
    """Return a PNG of the step's first images, as the network gets them."""
    from vitrail.pipeline.loading.local import read
    from vitrail.pipeline.loading.prefetch import to_device
    from vitrail.pipeline.transforms.picture import picture

    assert task.training
    sampler = task.training.sampler
    batches = read(sampler, range(step, step + 1), range(min(sampler.batch_size, MOST_DRAWN)))
    with closing(to_device(batches, sampler.spec, task.label_classes, "cpu")) as stream:
        return picture(next(stream), sampler.spec, task.card.class_names, most=None)
