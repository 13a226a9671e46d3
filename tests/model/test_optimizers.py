"""LAMB against timm's, and Muon against torch's."""

import copy
import dataclasses

import pytest
import torch
from timm.optim import Lamb

from tests.model.miniatures import training_cost
from tests.model.test_training import TINY, batch, learner
from vitrail.errors import UserError
from vitrail.model.families import describe
from vitrail.model.training.optimizer import Optimizer
from vitrail.model.training.optimizers import OPTIMIZERS, muon
from vitrail.model.training.settings import Optimization

RESNET = describe("R26x1", classes=5, resolution=8, stages=[1, 1], stem_width=32)


def steps_beside(settings, oracles_for, architecture=TINY):
    """Each parameter's change under our optimiser and under the oracles, given the same gradients for six steps."""
    ours = learner(settings, architecture).optimizer
    start = {name: parameter.detach().clone() for name, parameter in ours.parameters.items()}
    theirs = {name: torch.nn.Parameter(t.flatten(1).clone() if t.ndim == 4 else t.clone()) for name, t in start.items()}
    oracles, generator = oracles_for(theirs), torch.Generator().manual_seed(0)
    for step in range(1, 7):
        for name, parameter in ours.parameters.items():
            parameter.grad = torch.randn(parameter.shape, generator=generator) / step
            theirs[name].grad = parameter.grad.clone().view_as(theirs[name])
        ours.update(step)
        for oracle in oracles:
            for group in oracle.param_groups:
                group["lr"] = settings.learning_rate(step)
            oracle.step()
    return {name: (ours.parameters[name] - t, theirs[name].view_as(t) - t) for name, t in start.items()}


def decayed(parameters):
    kernels = {name for name, p in parameters.items() if p.ndim == 2 and name.endswith("weight")}
    return [
        {"params": [p for name, p in parameters.items() if (name in kernels) == bool(decay)], "weight_decay": decay}
        for decay in (0.3, 0)
    ]


def test_lamb_follows_timms():
    settings = Optimization(steps=6, name="lamb", lr=0.01, weight_decay=0.3, warmup_steps=2)
    for ours, theirs in steps_beside(settings, lambda parameters: [Lamb(decayed(parameters))]).values():
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-4)


def test_under_lamb_a_new_head_is_drawn_so_that_it_can_learn_and_a_trained_one_is_kept():
    trained = learner(settings := Optimization(steps=30, name="lamb", lr=0.03, warmup_steps=10))
    losses = [trained.step(step, batch(0))[0] for step in range(1, 31)]
    assert losses[-1] < 0.9 * losses[0]
    head = trained.replica.backbone.head.weight.clone()
    assert Optimizer(trained.replica.backbone, settings).parameters["head.weight"].equal(head)


@pytest.mark.parametrize("architecture", [TINY, RESNET], ids=["vit", "resnet"])
def test_muon_follows_torchs_in_the_blocks_matrices_and_adamw_elsewhere(architecture):
    settings, matrices = Optimization(steps=6, name="muon", lr=0.01, weight_decay=0.3, warmup_steps=2, clip=None), {}

    def oracles(parameters):
        matrices.update({name: p for name, p in parameters.items() if name.startswith("blocks.") and p.ndim == 2})
        rest = {name: p for name, p in parameters.items() if name not in matrices}
        theirs = torch.optim.Muon(matrices.values(), weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
        return theirs, torch.optim.AdamW(decayed(rest))

    for name, (ours, theirs) in steps_beside(settings, oracles, architecture).items():
        assert (ours - theirs).norm() / theirs.norm() < (0.03 if name in matrices else 1e-4), name  # torch's is in bf16


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_the_iteration_keeps_the_singular_vectors_and_puts_the_values_through_the_quintic(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(muon.orthogonalised(matrix), left * values @ right)
    assert not muon.orthogonalised(torch.zeros(shape)).any()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("architecture", [TINY, RESNET], ids=["vit", "resnet"])
def test_the_plan_counts_the_state_that_is_held(name, architecture):
    held = learner(Optimization(steps=1, name=name), architecture).optimizer.state()
    price = training_cost(architecture)
    assert OPTIMIZERS[name].state_values(price.parameters, price.block_matrices) == sum(map(torch.numel, held.values()))


def test_muon_leaves_depthwise_kernels_to_adamw_and_refuses_a_network_with_nothing_for_it():
    settings = Optimization(steps=1, name="muon")
    backbone = copy.deepcopy(learner(settings).replica.backbone)
    backbone.blocks[0].depthwise = torch.nn.Conv2d(4, 4, 3, groups=4)
    assert "blocks.0.depthwise.weight.exp_avg" in Optimizer(backbone, settings).state()
    backbone.blocks.requires_grad_(False)
    with pytest.raises(UserError, match="Use adamw"):
        Optimizer(backbone, settings)
    with pytest.raises(UserError, match="freeze_backbone keeps still"):
        dataclasses.replace(settings, freeze_backbone=True)


def test_momentum_defaults_to_the_optimisers_own():
    assert [Optimization(name=name).over(9, 9).momentum for name in ("sgd", "muon")] == [0.9, 0.95]
    assert dataclasses.replace(Optimization(name="muon"), momentum=0.9).over(9, 9).momentum == 0.9
