"""One task from start to end, on each worker: place the network, train it, save it, score it."""

import dataclasses
from contextlib import nullcontext

from vitrail.cluster import storage
from vitrail.jobs.output import best_file
from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Task, Training
from vitrail.jobs.worker.best import Best
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.devices import deterministic_kernels, fit_to_devices
from vitrail.jobs.worker.fallbacks import Fallbacks
from vitrail.jobs.worker.features import FeatureCache
from vitrail.jobs.worker.finite import check_finite
from vitrail.jobs.worker.loop import train
from vitrail.jobs.worker.scoring import Scorer
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.networks import adapted_tensors, initial_tensors
from vitrail.model.training.frozen import OnFeatures
from vitrail.model.training.parallel import Replica, place
from vitrail.model.training.step import Learner
from vitrail.model.weights.store import Weights, save_weights


def run_task(task: Task, context: WorkerContext) -> None:
    """Do what is left of a task. Every worker must call this."""
    task, capacity = fit_to_devices(task, context)
    fallbacks = Fallbacks(task, context.world, capacity)
    with deterministic_kernels() if task.execution.deterministic else nullcontext():
        if task.training:
            _train_and_score(task, task.training, context, fallbacks)
        else:
            _score(task, context, fallbacks)


def _score(task: Task, context: WorkerContext, fallbacks: Fallbacks) -> None:
    with fallbacks.placing():
        replica = _frozen(task.source, task.card.architecture, task, context)
    with Journal(task.folder) as journal, fallbacks.running(training=False):
        Scorer(task, FeatureCache(task, replica, context), context, final=True).run(task.steps, journal)


def _train_and_score(task: Task, training: Training, context: WorkerContext, fallbacks: Fallbacks) -> None:
    with fallbacks.placing():
        learner = new_learner(task, training, context)
        best = Best(training.keep_best, learner.weights, context)
    with fallbacks.running(training=False):
        cache = FeatureCache(task, learner.replica, context)
        if cache.prepare(training):
            learner.objective = OnFeatures()
    replica, scorer = learner.replica, Scorer(task, cache, context, final=True)
    with Journal(task.folder) as journal:
        with fallbacks.running(training=True):
            last_step = train(task, training, learner, best, cache, context, journal, fallbacks)
        with learner.final_weights():
            best.restore(last_step)
            tensors = replica.whole_tensors(learner.weights())
            with fallbacks.running(training=False):
                check_finite(task, replica, tensors, best.step or last_step)
            if context.world.is_main:
                journal.flush()  # saved weights mean that training is over, so its metrics must be stored by then
                if best.step:
                    best_file.write(task.folder, best.step, last_step)
                save_weights(storage.join(task.folder, "weights"), task.card, tensors)
            del tensors
            with fallbacks.running(training=False):
                scorer.run(best.step or task.steps, journal)


def new_learner(task: Task, training: Training, context: WorkerContext) -> Learner:
    a, source, objective = task.card.architecture, task.source, training.objective
    taught_by = objective.teacher_card
    teacher = _frozen(task.teacher, taught_by.architecture, task, context) if taught_by else None
    tensors = (
        adapted_tensors(source, a, task.new_head) if source else objective.initial(a, initial_tensors(a, task.seed))
    )
    trainable = "head" if training.optimization.freeze_backbone else "all"
    own = objective.modules(a, task.seed, source)
    replica = place(a, tensors, task.execution, context.world, trainable, source is not None, own, objective.frozen)
    return Learner(replica, training.optimization, task.objective, training.sampler.batch_size, objective, teacher)


def _frozen(weights: Weights | None, a: Architecture, task: Task, context: WorkerContext) -> Replica:
    tensors = adapted_tensors(weights, a, new_head=False) if weights else initial_tensors(a, task.seed)
    execution = dataclasses.replace(task.execution, activation_checkpointing=False)
    return place(a, tensors, execution, context.world, "none", is_trained=True)
