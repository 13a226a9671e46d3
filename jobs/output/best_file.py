"""`best.json`: the step whose weights a trial kept, and the step that it stopped at."""

from vitrail.cluster import storage

FORMAT = 1
FILE = "best.json"


def write(folder: str, best_step: int, last_step: int) -> None:
    """Store a trial's best and last steps in its folder."""
    storage.write_json(storage.join(folder, FILE), FORMAT, {"best_step": best_step, "last_step": last_step})


def read(folder: str) -> dict[str, int]:
    """Return a trial's `best_step` and `last_step`, or an empty dictionary if it has no `keep_best`."""
    if not storage.exists(location := storage.join(folder, FILE)):
        return {}
    content = storage.read_json(location, FORMAT)
    return {key: content[key] for key in ("best_step", "last_step")}
