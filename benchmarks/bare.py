"""Our training step with nothing around it: no Ray, loader or log."""

import contextlib

NEAR_EMPTY = {"name": "ViT-Ti/32", "width": 8, "depth": 1, "heads": 1, "mlp": 8}


@contextlib.contextmanager
def bare_learner(batch_size, name, **sizes):
    from tests.jobs.local import alone
    from vitrail.model.families import describe
    from vitrail.model.families.networks import initial_tensors
    from vitrail.model.objectives.classification.loss import ClassificationLoss
    from vitrail.model.training.parallel import load_replica
    from vitrail.model.training.settings import Execution, Optimization
    from vitrail.model.training.step import Learner

    architecture = describe(name, pre_logits=True, **sizes)
    with alone() as world:
        replica = load_replica(architecture, initial_tensors(architecture, 0), Execution(), world)
        yield Learner(replica, Optimization(10**6), ClassificationLoss(), batch_size)
