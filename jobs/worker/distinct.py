"""Counts the images that do not decode once each, however often training reads them and on whichever worker."""

from collections import deque
from collections.abc import Iterable

from vitrail.model.training.distributed import Distributed
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.sampling.sampler import TrainSampler


class DistinctBadImages:
    """The set of undecodable images that training has met, on all workers.

    Workers exchange ids only in `merge`, and only if one of them has met a new bad image.
    """

    def __init__(self, sampler: TrainSampler, world: Distributed, known: Iterable[int]) -> None:
        self.known = set(known)  # the same on every worker; an image is its id x datasets + its dataset's number
        self._sampler, self._world = sampler, world
        self._by_step: deque[set[int]] = deque()  # this worker's, of the steps that have not been reduced
        self._unmerged: set[int] = set()
        self._anyone_has_unmerged = False

    def find(self, batch: Batch) -> int:
        """Note the bad images in this worker's slice of a step, and return how many of them may be new."""
        new_images: set[int] = set()
        if batch.bad:
            (dataset_numbers,), (ids,) = self._sampler.picks(range(batch.step, batch.step + 1), batch.slots)
            images = ids * len(self._sampler.datasets) + dataset_numbers
            new_images = set(images[batch.weights == 0].tolist()) - self.known
        self._by_step.append(new_images)
        return len(new_images)

    def take_step(self, found_by_all: int) -> None:
        """Take the oldest step that `find` has seen, with the sum of all workers' results for it."""
        self._unmerged |= self._by_step.popleft()
        if found_by_all > 0:
            self._anyone_has_unmerged = True

    def merge(self) -> int:
        """Return how many new images the steps since the last call had. Every worker calls this at the same step."""
        if not self._anyone_has_unmerged:
            return 0
        unmerged_by_worker = self._world.broadcast(self._world.gather(self._unmerged))
        new = set[int]().union(*unmerged_by_worker) - self.known
        self.known |= new
        self._unmerged, self._anyone_has_unmerged = set(), False
        return len(new)
