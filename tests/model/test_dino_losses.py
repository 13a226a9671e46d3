"""DINO's losses and masks, against lightly and against direct computations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vitrail.model.objectives.context import StepContext
from vitrail.model.objectives.dino import losses
from vitrail.model.objectives.dino.masks import block_masks, mask_draws
from vitrail.model.objectives.dino.objective import Dino
from vitrail.pipeline.rng import uniform


class Alone:
    all_gather = all_reduce = staticmethod(lambda values: values)


def context_of(images):
    return StepContext(0, 1, 1, images, range(images), range(images), torch.device("cpu"), None, Alone())


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def dino_losses(student, teacher, prototypes, weights):
    pairs, unit = losses.differing_views(student.shape[1], "cpu"), F.normalize(prototypes, dim=1)
    return losses.prototype_loss(
        student, teacher.detach(), (unit, unit.detach().flip(0)), 0.05, pairs, weights, context_of(len(student))
    )


@pytest.mark.parametrize("logits_in_a_chunk", [2**26, 3 * 5 * 40])
def test_the_loss_is_that_of_a_plain_sinkhorn_in_any_chunks(monkeypatch, logits_in_a_chunk):
    monkeypatch.setattr(losses, "LOGITS_IN_A_CHUNK", logits_in_a_chunk)
    student, teacher, prototypes = drawn(11, 5, 8), drawn(11, 2, 8, seed=1), drawn(40, 8, seed=2)
    ours, entropy = dino_losses(student, teacher, prototypes, torch.ones(11))

    unit = F.normalize(prototypes.double(), dim=1)
    targets = (F.normalize(teacher.double(), dim=2) @ unit.flip(0).T / 0.05).exp().detach()
    for _ in range(3):
        targets = targets / targets.sum((0, 1))
        targets = targets / targets.sum(2, keepdim=True)
    logs = (F.normalize(student.double(), dim=2) @ unit.T / 0.1).log_softmax(2)
    terms = [-(targets[:, t] * logs[:, s]).sum(1) for t in range(2) for s in range(5) if s != t]
    expected = torch.stack(terms).mean(0).float()
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(entropy, torch.special.entr(targets).sum(2).mean(1).float(), atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(each.mean(), [student, prototypes]) for each in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_an_image_that_did_not_decode_changes_no_other_images_loss():
    student, teacher, prototypes, weights = drawn(9, 4, 8), drawn(9, 2, 8, seed=1), drawn(40, 8, seed=2), torch.ones(9)
    weights[8] = 0

    def of_first(count):
        context, kept = context_of(count), weights[:count]
        dino, _ = dino_losses(student[:count], teacher[:count], prototypes, kept)
        koleo = losses.koleo_loss(teacher[:count], kept, context)
        return dino[:8], koleo[:8], losses.rank_and_spread(student[:count, 0], kept, context)

    torch.testing.assert_close(of_first(9), of_first(8))


@pytest.mark.parametrize(("images", "groups"), [(10, [10]), (128, [64, 64]), (150, [64, 86])])
def test_koleo_is_lightlys_in_each_group_of_slots(images, groups):
    from lightly.loss import KoLeoLoss

    features = drawn(images, 2, 16)
    ours = losses.koleo_loss(features, torch.ones(images), context_of(images)).mean()
    parts = [len(group) * KoLeoLoss()(view) for group in features.split(groups) for view in group.unbind(1)]
    theirs = sum(parts) / images
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(each, features) for each in (ours, theirs)), atol=1e-5, rtol=0)


def test_the_rank_counts_directions_and_the_spread_is_the_variance():
    def measured(features):
        return [each.item() for each in losses.rank_and_spread(features, torch.ones(len(features)), context_of(1))]

    axes = torch.eye(16)[:5]
    assert measured(torch.cat([axes, -axes])) == pytest.approx([5, 1])
    assert measured(torch.eye(16)[[0] * 8]) == [0, 0]


@pytest.mark.parametrize("grid", [(14, 14), (4, 4), (1, 2), (3, 9)])
def test_one_view_of_each_image_loses_a_tenth_to_a_half_of_its_patches(grid):
    patches = grid[0] * grid[1]
    masks = block_masks(uniform(0, "ibot", 1, range(500), mask_draws(grid)), grid)
    counts = masks.sum(2)
    assert ((counts > 0).sum(1) == 1).all() and 200 < (counts[:, 0] > 0).sum() < 300
    assert max(1, patches // 10) <= counts.sum(1).min() and counts.max() <= patches / 2
    assert np.array_equal(block_masks(uniform(0, "ibot", 1, range(6, 8), mask_draws(grid)), grid), masks[6:8])
    if patches == 196:
        hidden = masks.any(1).reshape(-1, *grid)
        assert hidden.mean() == pytest.approx(0.3, abs=0.02)
        assert (hidden[:, 1:] & hidden[:, :-1]).sum() > 0.7 * hidden[:, 1:].sum()  # blocks: at random it would be 0.35


def test_the_schedules():
    dino = Dino().for_length(1000)
    assert [dino.temperature_at(step) for step in (1, 151, 301, 1000)] == pytest.approx([0.04, 0.055, 0.07, 0.07])
    assert [dino.momentum_at(step, 1000) for step in (1, 501, 1001)] == pytest.approx([0.992, 0.996, 1])
