"""DINO's losses over the global batch. r is rows (images, or masked patches), K prototypes and D the bottleneck.

Logits are [rows, views, K], too many to hold for a whole batch. So they are made a chunk of rows at a time from the
heads' small vectors, and made again in the backward pass.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vitrail.model.objectives.context import StepContext

STUDENT_TEMPERATURE = 0.1
KOLEO_GROUP = 64  # slots, among which an image's neighbour is sought: what one of the authors' GPUs holds
LOGITS_IN_A_CHUNK = 2**26
_SINKHORN_ITERATIONS = 3
_EPSILON = 1e-8


def prototype_loss(
    student: Tensor,
    teacher: Tensor,
    prototypes: tuple[Tensor, Tensor],
    temperature: float,
    pairs: Tensor,
    weights: Tensor,
    context: StepContext,
) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy [r] against the teacher's targets, and the entropy [r] of those targets.

    `student` is [r, S, D] and `teacher` [r, T, D], and `prototypes` has the [K, D] of each. `pairs` [S, T] is the
    share of the loss that each pair of views has. A row whose weight is 0 has no part in any other row's target.
    """
    student = F.normalize(student, dim=-1) / STUDENT_TEMPERATURE
    teacher = F.normalize(teacher, dim=-1) / temperature
    student_prototypes, teacher_prototypes = prototypes
    size = max(1, LOGITS_IN_A_CHUNK // (student.shape[1] * len(student_prototypes)))
    chunks = [(start, start + size) for start in range(0, len(student), size)]

    @functools.lru_cache(maxsize=1)  # so a batch of one chunk makes them once
    def teacher_logits(start: int, stop: int) -> Tensor:
        return teacher[start:stop] @ teacher_prototypes.T

    # Sinkhorn-Knopp starts from exp(logits), and divides in turn each prototype and each row by its sum. Its result
    # is softmax(logits + offsets), with an offset for each prototype, so only those are kept.
    offsets = torch.zeros_like(teacher_prototypes[:, 0])
    for iteration in range(_SINKHORN_ITERATIONS):
        totals = torch.zeros_like(offsets)
        for start, stop in chunks:
            logits = teacher_logits(start, stop)
            shares = (logits + offsets).softmax(-1) if iteration else logits.exp()
            totals += (weights[None, start:stop] @ shares.flatten(1)).view(-1, len(offsets)).sum(0)
        offsets = offsets - context.all_reduce(totals).clamp(min=torch.finfo().tiny).log()

    def of_chunk(vectors: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        log_targets = (teacher_logits(start, stop) + offsets).log_softmax(-1)
        targets = log_targets.exp()
        log_student = (vectors @ student_prototypes.T).log_softmax(-1)
        cross_entropies = -(log_student @ targets.mT)  # [r, S, T]
        return (cross_entropies * pairs).sum((1, 2)), -(targets * log_targets).sum(-1).mean(1)

    if len(chunks) == 1:
        return of_chunk(student, *chunks[0])
    results = [
        checkpoint(of_chunk, student[start:stop], start, stop, use_reentrant=False, preserve_rng_state=False)
        for start, stop in chunks
    ]
    losses, entropies = zip(*results, strict=True)
    return torch.cat(losses), torch.cat(entropies)


def differing_views(student_views: int, device: torch.device) -> Tensor:
    """Return the `pairs` that average over the student's views and the teacher's two, but for a view with itself."""
    pairs = 1 - torch.eye(student_views, 2, device=device)
    return pairs / (2 * student_views - 2)


def koleo_loss(features: Tensor, weights: Tensor, context: StepContext) -> Tensor:
    """Return [n]: -log(the distance to the nearest other image in a group of slots), summed over the views.

    `features` is [n, views, width]. An image with no other in its group has a loss of 0.
    """
    own = F.normalize(features, dim=-1, eps=_EPSILON)
    everyones, slots = context.all_gather(own), context.slots
    all_slots = torch.arange(context.batch_size, device=slots.device)
    last_group = max(0, context.batch_size // KOLEO_GROUP - 1)  # it takes the slots that are left over
    groups = (all_slots // KOLEO_GROUP).clamp(max=last_group)
    is_candidate = (groups[slots, None] == groups) & (slots[:, None] != all_slots) & (context.all_gather(weights) > 0)
    with torch.no_grad():  # new networks give nearly equal features, whose cosines fp32 cannot tell apart
        cosines = torch.einsum("nvw,bvw->nvb", *(F.normalize(each.double(), dim=-1) for each in (own, everyones)))
        nearest = cosines.masked_fill(~is_candidate[:, None], -2).argmax(-1)
    neighbours = everyones[nearest, torch.arange(own.shape[1], device=slots.device)]
    distances = F.pairwise_distance(own, neighbours, eps=_EPSILON)
    return -(distances + _EPSILON).log().sum(1) * is_candidate.any(1)


@torch.no_grad()
def rank_and_spread(features: Tensor, weights: Tensor, context: StepContext) -> tuple[Tensor, Tensor]:
    """Return how many directions the global batch's unit features [n, width] vary in, and their total variance.

    With the eigenvalues v of their covariance, these are (sum v)^2 / sum v^2 and sum v. Neither needs a decomposition,
    for which the host would wait.
    """
    unit = F.normalize(features, dim=1) * weights[:, None]
    sums = context.all_reduce(torch.cat([unit.sum(0), weights.sum()[None]]))
    count = sums[-1].clamp(min=1)
    centred = unit - sums[:-1] / count * weights[:, None]
    covariance = context.all_reduce(centred.T @ centred) / count
    spread = covariance.diagonal().sum()
    concentration = (covariance / spread.clamp(min=torch.finfo().tiny)).square().sum()
    return torch.where(spread > 0, 1 / concentration, 0), spread
