"""With a bf16 residual stream, a network computes what it did, to bf16's rounding."""

import pytest
import torch

from tests.model.miniatures import images, miniature, random_network
from vitrail.model.families.norms import use_bf16_residual


@pytest.mark.parametrize("kind", ["vit-pre-logits", "vit-mean-sincos", "resnet", "hybrid"])
def test_logits_and_gradients_are_about_as_near_to_fp32s_as_autocasts_are(kind):
    def outcome(bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = network(images(count=8)).float()
        gradients = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
        return logits.detach(), torch.cat([each.flatten() for each in gradients])

    network = random_network(miniature(kind))
    exact, usual = outcome(False), outcome(True)
    use_bf16_residual(network)
    for ours, theirs, true in zip(outcome(True), usual, exact, strict=True):
        assert ours.dtype == torch.float32 and not torch.equal(ours, theirs)
        assert (ours - true).norm() < 3 * (theirs - true).norm()
