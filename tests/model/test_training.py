"""The step and its parts, against torch, scikit-learn and arithmetic."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn import functional

from vitrail.model.evaluation import fewshot
from vitrail.model.families import describe
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner, infer

TINY = describe("ViT-Ti/4", classes=5, resolution=8, width=16, depth=3, heads=2, mlp=32, pre_logits=True)


def learner(optimization, architecture=TINY, device="cpu", **execution):
    world = Distributed(0, 1, 1, torch.device(device), None, None)
    replica = load_replica(architecture, initial_tensors(architecture, 0), Execution(**execution), world)
    return Learner(replica, optimization, ClassificationLoss(), batch_size=6)


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (6,), generator=generator)
    images, targets = torch.randn(6, 3, 8, 8, generator=generator), functional.one_hot(labels, 5).float()
    return {"image": images, "targets": targets, "weights": torch.ones(6)}


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_steps_equal_a_plain_torch_loop(name):
    settings = Optimization(steps=6, name=name, lr=0.01, weight_decay=0.3, warmup_steps=2, clip=0.5)
    ours = learner(settings)
    plain = copy.deepcopy(ours.replica.network)
    kernels = [module.weight for module in plain.modules() if isinstance(module, torch.nn.Linear)]
    kernels.append(plain.embedding.weight)
    others = [p for p in plain.parameters() if not any(p is kernel for kernel in kernels)]
    groups = [{"params": kernels, "weight_decay": 0.3}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups) if name == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    for step in range(1, 7):
        images, targets, weights = batch(step).values()
        total, count, norm = ours.step(step, {"image": images, "targets": targets, "weights": weights}, passes=4)
        loss = functional.cross_entropy(plain(images), targets.argmax(1))
        optimizer.zero_grad()
        loss.backward()
        expected_norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = settings.learning_rate(step)
        optimizer.step()
        torch.testing.assert_close((total / count, norm), (loss.detach(), expected_norm))
    torch.testing.assert_close(infer(ours.replica, images)[1], plain(images).detach())


def test_schedules_warm_up_then_decay():
    linear = Optimization(steps=12, lr=1.0, warmup_steps=2, end_lr=0.1)
    cosine = dataclasses.replace(linear, schedule="cosine", end_lr=0)
    assert [linear.learning_rate(step) for step in (1, 2, 3, 8, 13)] == pytest.approx([0.5, 1, 1, 0.55, 0.1])
    assert [cosine.learning_rate(step) for step in (2, 8, 13)] == pytest.approx([1, 0.5, 0])


def changes(settings):
    trained = learner(settings)
    trained.replica.network.head.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    before = copy.deepcopy(trained.replica.network.state_dict())
    trained.step(1, batch(0))
    return {name: tensor - before[name] for name, tensor in trained.replica.network.state_dict().items()}


def test_layer_decay_slows_each_earlier_block():
    plain = Optimization(steps=1, name="sgd", lr=1, weight_decay=0)
    full, slowed = changes(plain), changes(dataclasses.replace(plain, layer_decay=0.5))
    for prefix, scale in {"head.": 1, "blocks.2.": 0.5, "blocks.0.": 0.125, "positions": 0.0625}.items():
        name = max((name for name in full if name.startswith(prefix)), key=lambda name: full[name].norm())
        assert slowed[name].norm() / full[name].norm() == pytest.approx(scale, rel=1e-3)


def test_the_average_weighs_each_step_by_its_age_and_the_start_not_at_all():
    trained, history = learner(Optimization(steps=3, lr=0.1, ema=0.5)), []
    head = trained.replica.network.head.weight
    for step in (1, 2, 3):
        trained.step(step, batch(step))
        history.append(head.detach().clone())
    with trained.final_weights():
        torch.testing.assert_close(head.detach(), (history[0] + 2 * history[1] + 4 * history[2]) / 7)
    assert torch.equal(head, history[2])


def test_losses_match_their_definitions():
    logits, targets = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)), batch(0)["targets"]
    smoothed = functional.cross_entropy(logits, targets.argmax(1), reduction="none", label_smoothing=0.1)
    torch.testing.assert_close(ClassificationLoss(label_smoothing=0.1).losses(logits, targets), smoothed)
    summed = -(targets * functional.logsigmoid(logits) + (1 - targets) * functional.logsigmoid(-logits)).sum(1)
    torch.testing.assert_close(ClassificationLoss("sigmoid").losses(logits, targets), summed)


@pytest.mark.parametrize(("samples", "width"), [(12, 40), (90, 8)])
def test_the_ridge_solver_matches_scikit_learns(samples, width):
    random = np.random.default_rng(0)
    support, queries = random.normal(2, 3, (samples, width)), random.normal(2, 3, (20, width))
    labels = np.arange(samples) % 3

    def prepared(x):
        return np.hstack([(x - support.mean(0)) / (support.std(0) + 1e-5), np.full((len(x), 1), 100)])

    oracle = Ridge(alpha=1024, fit_intercept=False).fit(prepared(support), 2 * np.eye(4)[labels] - 1)
    ours = fewshot.fit(torch.tensor(support), torch.tensor(labels), classes=4)
    np.testing.assert_allclose(ours.scores(torch.tensor(queries)), oracle.predict(prepared(queries)), atol=1e-7)
