"""One task from start to end, on each worker: place the network, train it, save it, score it."""

from collections.abc import Iterator

from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.output import best_file
from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Task
from vitrail.jobs.worker.best import Best
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.loop import train
from vitrail.jobs.worker.scoring import Scorer
from vitrail.model.families.networks import adapted_tensors, initial_tensors
from vitrail.model.training.parallel import place
from vitrail.model.training.step import Learner
from vitrail.model.weights.store import save_weights


def run_task(task: Task, context: WorkerContext) -> None:
    training = task.training
    trainable = "none" if training is None else "head" if training.optimization.freeze_backbone else "all"
    starting, is_trained = _starting_tensors(task), task.source is not None
    replica = place(task.card.architecture, starting, task.execution, context.world, trainable, is_trained)
    scorer = Scorer(task, replica, context, final=True)
    with Journal(task.folder) as journal:
        if training is None:
            scorer.run(task.steps, journal)
            return
        learner = Learner(replica, training.optimization, task.objective, training.sampler.batch_size)
        best = Best(training.keep_best, replica.network, context)
        last_step = train(task, training, learner, best, context, journal)
        with learner.final_weights():
            best.restore(last_step)
            tensors = replica.whole_tensors()
            if context.world.is_main:
                journal.flush()  # saved weights mean that training is over, so its metrics must be stored by then
                if best.step:
                    best_file.write(task.folder, best.step, last_step)
                save_weights(storage.join(task.folder, "weights"), task.card, tensors)
            del tensors
            scorer.run(best.step or task.steps, journal)


def _starting_tensors(task: Task) -> Iterator[tuple[str, Tensor]]:
    if task.source is None:
        return initial_tensors(task.card.architecture, task.seed)
    return adapted_tensors(task.source, task.card.architecture, task.new_head)
