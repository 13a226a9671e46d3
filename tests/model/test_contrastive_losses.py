"""SigLIP's and CLIP's losses, against open_clip's."""

import pytest
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, SigLipLoss

from tests import fake_cuda
from tests.model.fake_steps import Tracker
from vitrail.model.objectives.context import StepContext
from vitrail.model.objectives.contrastive import losses
from vitrail.model.training.peers import WorkerPeers
from vitrail.model.training.rehearsal import LikePeers


def mean_loss(name, inputs, weights, context):
    images, texts, log_scale, bias = inputs
    if name == "siglip":
        each = losses.siglip_loss(images, texts, log_scale.exp(), bias, weights, context)
    else:
        each = losses.clip_loss(images, texts, log_scale.exp(), weights, context)
    return (each * weights).sum() / len(weights)


@pytest.mark.parametrize("bad", [[], [3, 20]])
@pytest.mark.parametrize("chunk", [losses.CHUNK_LOGITS, 200])
@pytest.mark.parametrize("name", ["siglip", "clip"])
def test_the_loss_and_every_gradient_are_open_clips(monkeypatch, name, chunk, bad):
    monkeypatch.setattr(losses, "CHUNK_LOGITS", chunk)
    generator, count = torch.Generator().manual_seed(0), 37
    images = F.normalize(torch.randn(count, 16, generator=generator))
    texts = F.normalize(images + 0.5 * torch.randn(count, 16, generator=generator))
    inputs = [each.requires_grad_() for each in (images, texts, torch.tensor([2.5]), torch.tensor([-4.0]))]
    weights = torch.ones(count).index_fill(0, torch.tensor(bad, dtype=torch.long), 0)
    context = StepContext(0, 1, 1, count, range(count), range(count), images.device, None, LikePeers(count))
    ours, good = mean_loss(name, inputs, weights, context), weights > 0
    oracle = SigLipLoss() if name == "siglip" else ClipLoss()
    theirs = (
        oracle(images[good], texts[good], inputs[2].exp(), inputs[3] if name == "siglip" else None) * weights.mean()
    )
    used = inputs if name == "siglip" else inputs[:3]
    results = [(loss, *torch.autograd.grad(loss, used)) for loss in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def peak_of_the_loss(name, workers, batch_size=32_768, width=768):
    rows = range(batch_size // workers)
    with fake_cuda.world(workers) as world, Tracker() as tracker:
        shapes = [(len(rows), width), (len(rows), width), (1,), (1,)]
        inputs = [torch.empty(shape, device=world.device, requires_grad=True) for shape in shapes]
        context = StepContext(0, 1, 1, batch_size, rows, rows, world.device, None, WorkerPeers(world, batch_size))
        mean_loss(name, inputs, torch.ones(len(rows), device=world.device), context).backward()
    return tracker.get_tracker_snapshot("peak")[world.device]["Total"]


@pytest.mark.parametrize("workers", [256, 16])
@pytest.mark.parametrize("name", ["siglip", "clip"])
def test_a_batch_of_32768_takes_under_a_gigabyte_a_worker(on_fake_cuda, name, workers):
    peak = on_fake_cuda(peak_of_the_loss, name, workers)
    print(f"{name} on {workers} workers: {peak / 1e9:.2f} GB")
    assert 4 * 32_768 * 768 < peak < 1e9
