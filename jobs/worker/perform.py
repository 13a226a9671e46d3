"""One task from start to end, on each worker: place the network, train it, save it, score it."""

from collections.abc import Iterator

from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Task
from vitrail.jobs.worker import evaluate
from vitrail.jobs.worker.post import Post
from vitrail.jobs.worker.train import train
from vitrail.model.adapt import adapted_tensors
from vitrail.model.initial import initial_tensors
from vitrail.model.parallel import place
from vitrail.model.step import Learner
from vitrail.model.weights import save_weights


def perform(task: Task, post: Post) -> None:
    training = task.training
    trainable = "none" if training is None else "head" if training.optimization.freeze_backbone else "all"
    replica = place(task.card.architecture, _starting_tensors(task), task.execution, post.team, trainable)
    with Journal(task.folder) as journal:
        if training is None:
            evaluate.at_the_end(task, replica, post, journal)
            return
        learner = Learner(replica, training.optimization, task.objective, training.feed.batch_size)
        train(task, training, learner, post, journal)
        with learner.final_weights():
            tensors = replica.whole_tensors()
            if post.team.leads:
                journal.flush()  # saved weights mean that training is over, so its metrics must be stored by then
                save_weights(storage.join(task.folder, "weights"), task.card, tensors)
            del tensors
            evaluate.at_the_end(task, replica, post, journal)


def _starting_tensors(task: Task) -> Iterator[tuple[str, Tensor]]:
    if task.source is None:
        return initial_tensors(task.card.architecture, task.seed)
    return adapted_tensors(task.source, task.card.architecture, new_head=task.training is not None)
