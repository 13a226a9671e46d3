"""`trial.json`: what a trial is. The driver writes it; MLflow's mirror and reports read it."""

from typing import Any

from vitrail.cluster import storage

FORMAT = 1
FILE = "trial.json"


def exists(folder: str) -> bool:
    return storage.exists(storage.join(folder, FILE))


def read(folder: str) -> dict[str, Any]:
    return storage.read_json(storage.join(folder, FILE), FORMAT)


def write(folder: str, content: dict[str, Any]) -> None:
    storage.write_json(storage.join(folder, FILE), FORMAT, content)
