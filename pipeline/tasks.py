"""Running a batch of independent pieces of work, here or as Ray tasks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from vitrail.errors import RunError, UserError

T = TypeVar("T")
R = TypeVar("R")
StartRay = Callable[[], None]


def run_tasks(work: Callable[[T], R], items: Iterable[T], start_ray: StartRay | None) -> Iterator[R]:
    """Yield `work(item)` for each item, in any order: from Ray tasks, or in this process if there is no `start_ray`."""
    if start_ray is None:
        yield from map(work, items)
        return
    start_ray()
    import ray

    # No CPU is reserved, since a job's workers may already hold them all: the number in flight is the limit.
    task: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(lambda item: work(item))
    waiting = iter(items)
    running: list[Any] = []
    try:
        while True:
            room = max(1, int(ray.cluster_resources().get("CPU", 1))) - len(running)
            running += [task.remote(item) for item in islice(waiting, max(room, 0))]
            if not running:
                return
            [done], running = ray.wait(running)
            yield ray.get(done)
    except ray.exceptions.RayTaskError as error:  # its message is a traceback, which only a bug should show
        raise error.cause if isinstance(error.cause, UserError | RunError | OSError) else error from None
    finally:
        for reference in running:
            ray.cancel(reference)
