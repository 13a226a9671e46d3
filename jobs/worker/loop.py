"""The training loop, which every worker runs. Pretraining and fine-tuning differ only in their settings."""

import logging
import time
from contextlib import closing

from vitrail.cluster import storage
from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Diverged, Paused, Task, Training
from vitrail.jobs.worker import memory, patch_pictures, pictures, scoring
from vitrail.jobs.worker.best import Best
from vitrail.jobs.worker.collapse import CollapseGuard
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.fallbacks import Fallbacks
from vitrail.jobs.worker.features import FeatureCache
from vitrail.jobs.worker.meter import Meter, Votes
from vitrail.model.training import checkpoint, checkpoint_load, checkpoint_store
from vitrail.model.training.passes import default_generator
from vitrail.model.training.step import Learner
from vitrail.pipeline import rng
from vitrail.pipeline.transforms.picture import picture


def train(
    task: Task,
    training: Training,
    learner: Learner,
    best: Best,
    cache: FeatureCache,
    context: WorkerContext,
    journal: Journal,
    fallbacks: Fallbacks,
) -> int:
    """Train from the newest checkpoint on, and return the last step that was taken."""
    world, cadence, steps = context.world, training.cadence, training.optimization.steps
    folder = storage.join(task.folder, "checkpoints")
    guard = CollapseGuard(task, learner)
    start = _resume(folder, learner, best, guard, context)
    if best.is_out_of_patience:
        return start.step
    if start.step == 0 and training.objective.scores_first_weights:
        with fallbacks.running(training=False):
            if training.objective.watches_features:
                patch_pictures.write(task, training, learner.replica, step=0)
            best.consider(0, scoring.Scorer(task, cache, context, final=False).run(0, journal))
    meter = Meter(task, training, context, journal, start.step, start.counters, guard.observe)
    cooldown_start = training.optimization.cooldown_after  # its checkpoint is kept: a longer run goes on from it
    saver = checkpoint.Saver(
        folder, cadence.keep_checkpoints, world, journal.flush, cooldown_start, context.reporter.say
    )
    _, passes = memory.training_pass(task, world.size)
    saved_at, step = time.monotonic(), start.step
    stream = cache.inputs(training, range(start.step + 1, steps + 1))

    with guard.saving_if_diverged(), closing(stream), saver.closing(after=Diverged):
        for inputs in stream:
            step, batch = inputs.step, inputs.tensors | {"weights": inputs.weights}
            # torch's own generator is for the layers of a user's network whose randomness cannot be keyed.
            default_generator(world.device).manual_seed(int(rng.key(task.seed, "dropout", step, world.rank)))
            result = learner.step(step, batch, passes)
            if step == 1 and world.is_main:
                png = picture(cache.with_images(training, inputs), training.sampler.spec, task.card.class_names)
                pictures.write_batch(task.folder, training, png)
            if pictures.is_due(training, step):
                with meter.aside():
                    pictures.draw(task, training, learner, step, batch)

            overdue = time.monotonic() - saved_at > 60 * cadence.checkpoint_minutes
            meter.record(inputs, result, learner.part_names, Votes(context.reporter.pause_wanted(), overdue))
            if guard.is_due(step):
                meter.settle()
                guard.check(step)
            if scoring_task := scoring.due(task, step):
                with meter.aside(), learner.final_weights(), fallbacks.running(training=False):
                    best.consider(step, scoring.Scorer(scoring_task, cache, context, final=False).run(step, journal))

            saver.check()
            pause, timed_save = meter.take_votes()  # a few steps old, and the same on every worker
            if pause or timed_save or step % cadence.checkpoint_every == 0 or step == cooldown_start:
                meter.settle()  # never save weights that have diverged
                pause |= meter.take_votes().pause
                counters = meter.counters() | best.counters() | guard.counters()
                saver.save(step, learner.state() | best.state() | guard.state(), counters, last=pause)
                saved_at = time.monotonic()
            if pause and step < steps:
                saver.close()
                if world.is_main and saver.saved_step == step:
                    context.reporter.say(logging.INFO, f"Saved a checkpoint at step {step}.")
                elif world.is_main:
                    lost_from = (saver.saved_step or start.step) + 1
                    context.reporter.say(logging.ERROR, f"Not saved: steps {lost_from} to {step} will be taken again.")
                raise Paused
            if best.is_out_of_patience:
                break
        meter.settle()
    return step


def _resume(
    folder: str, learner: Learner, best: Best, guard: CollapseGuard, context: WorkerContext
) -> checkpoint_store.Commit:
    """Load the newest sound checkpoint, if there is one."""
    state = learner.state() | best.state() | guard.state()
    start = checkpoint_load.resume(folder, state, context.world, context.reporter.say)
    if start is None:
        return checkpoint_store.Commit(folder, 0, {})
    best.resume(start.counters)
    guard.resume(start.counters)
    if context.world.is_main:
        context.reporter.say(logging.INFO, f"Resuming after step {start.step}.")
    return start
