"""One task from start to end, on each worker: build the network, train it, save it, score it."""

import dataclasses
from contextlib import nullcontext

from vitrail.cluster import storage
from vitrail.jobs.output import best_file
from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Task, Training
from vitrail.jobs.worker.best import Best
from vitrail.jobs.worker.calibrate import calibrate
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.devices import deterministic_kernels, fit_to_devices
from vitrail.jobs.worker.fallbacks import Fallbacks
from vitrail.jobs.worker.features import FeatureCache
from vitrail.jobs.worker.finite import check_finite
from vitrail.jobs.worker.loop import train
from vitrail.jobs.worker.scoring import Scorer
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.objective import HeadOnFeatures
from vitrail.model.training import lora
from vitrail.model.training.building import build_backbone, build_model, tune
from vitrail.model.training.parallel import Replica, fill, load_replica, parallelize
from vitrail.model.training.step import Learner
from vitrail.model.weights.store import save_weights
from vitrail.model.weights.text import load_text_tower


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
    if task.source:  # a calibration is known only once the weights are made
        task = dataclasses.replace(task, card=dataclasses.replace(task.card, calibration=task.source.card.calibration))
    if task.card.regresses:  # the saved head adds each target's mean, beside which 16 bits lose the rest
        task = task.with_execution(precision="fp32", bf16_residual=False, bf16_gather=False)
    with fallbacks.placing():
        replica = _frozen(task, context)
    with Journal(task.folder) as journal, fallbacks.running(training=False):
        Scorer(task, FeatureCache(task, replica, context), context, final=True).run(task.steps, journal)


def _train_and_score(task: Task, training: Training, context: WorkerContext, fallbacks: Fallbacks) -> None:
    with fallbacks.placing():
        learner = new_learner(task, training, context)
        best = Best(training.keep_best, learner.weights, context)
    with fallbacks.running(training=False):
        cache = FeatureCache(task, learner.replica, context)
        if cache.prepare(training):
            learner.objective = HeadOnFeatures()
    replica = learner.replica
    with Journal(task.folder) as journal:
        with fallbacks.running(training=True):
            last_step = train(task, training, learner, best, cache, context, journal, fallbacks)
        with learner.final_weights():
            best.restore(last_step)
            if training.calibrate:
                with fallbacks.running(training=False):
                    task = calibrate(task, Scorer(task, cache, context, final=False))
            tensors = learner.as_saved(learner.weights())
            with fallbacks.running(training=False):
                check_finite(task, replica, tensors, last_step if best.step is None else best.step)
            if context.world.is_main:
                journal.flush()  # saved weights mean that training is over, so its metrics must be stored by then
                if best.step is not None:
                    best_file.write(task.folder, best.step, last_step)
                save_weights(storage.join(task.folder, "weights"), task.card, tensors)
            del tensors
            with fallbacks.running(training=False):
                Scorer(task, cache, context, final=True).run(task.steps if best.step is None else best.step, journal)


def new_learner(task: Task, training: Training, context: WorkerContext) -> Learner:
    """Build the task's model on this worker, with its first weights and a new optimiser."""
    architecture, start_weights = task.card.architecture, task.source
    objective, sources = training.objective, task.setup.sources
    backbone = build_backbone(
        architecture, "head" if training.optimization.freeze_backbone else "all", start_weights is not None
    )
    model = build_model(tune(backbone, training.tuning), objective, sources, task.seed)
    objective.initialise(model.aux_modules, task.seed, start_weights)
    has_unused_parameters = objective.coupled or not objective.uses_every_parameter or training.tuning.lora is not None
    replica = parallelize(model, task.execution, context.world, has_unused_parameters)
    if start_weights:
        fill(backbone, start_weights.adapted_to(architecture, task.new_head))
    else:
        fill(backbone, objective.initial_tensors(architecture, initial_tensors(architecture, task.seed)))
    fill(backbone, lora.initial_tensors(backbone.network, task.seed))
    for name, source_architecture in sources.items():
        fill(model[name], task.sources[name].adapted_to(source_architecture, new_head=False))
    return Learner(
        replica, training.optimization, task.loss_fn, training.sampler.batch_size, objective, training.tuning
    )


def _frozen(task: Task, context: WorkerContext) -> Replica:
    """Build the task's network on this worker, for inference only."""
    architecture = task.card.architecture
    tensors = (
        task.source.adapted_to(architecture, new_head=False)
        if task.source
        else initial_tensors(architecture, task.seed)
    )
    execution = dataclasses.replace(task.execution, activation_checkpointing=False)
    text_tower = load_text_tower(task.source, task.card.text) if task.source and task.card.text else None
    return load_replica(architecture, tensors, execution, context.world, "none", is_trained=True, text_tower=text_tower)
