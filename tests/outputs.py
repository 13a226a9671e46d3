"""Output folders written as a driver writes them, with no training."""

import time
import uuid

from vitrail.cluster import storage
from vitrail.jobs.output import journal
from vitrail.jobs.output.summary import Summary, pending
from vitrail.jobs.settings import sweep
from vitrail.model.training import checkpoint_store

EPOCH = 1_700_000_000.0


class Output:
    def __init__(self, location, kinds, uri="sqlite:////unused.db", experiment="vitrail", name="job"):
        self.location, self.uri, self.experiment = str(location), uri, experiment
        self.summary = Summary.begin(self.location, name, kinds, uri, experiment)
        storage.write(storage.join(self.location, "job.yaml"), f"name: {name}\n".encode())

    def start(self, stage, number=0, swept=None, **facts):
        """Start a trial, or take it up again, and return its folder."""
        folder = storage.join(self.location, "stages", stage, str(number))
        file = storage.join(folder, "trial.json")
        with self.summary.edit() as content:
            entry = content["stages"][stage]
            trial = storage.read_json(file, 1) if storage.exists(file) else _new_trial(stage, entry["kind"], swept)
            storage.write_json(file, 1, trial | facts)
            entry["status"] = "running"
            if swept is not None:
                entry.setdefault("trials", []).append(entry := pending(label=sweep.label(swept), settings=swept))
            entry.update(status="running", folder=folder)
        return folder

    def end(self, where=None, status="finished", **fields):
        """End the trial in a folder, the stage of a name, or the job."""
        with self.summary.edit() as content:
            self._entry(content, where).update(status=status, **fields)

    def entry(self, where=None):
        """The same choice, as summary.json has it now."""
        return self._entry(Summary.open(self.location).snapshot(), where)

    @staticmethod
    def _entry(content, where):
        if where is None or where in content["stages"]:
            return content["stages"].get(where, content)
        every = (entry for stage in content["stages"].values() for entry in (stage, *stage.get("trials", ())))
        return next(entry for entry in every if entry.get("folder") == where)


def _new_trial(stage, kind, swept):
    return {
        "id": uuid.uuid4().hex,
        "stage": stage,
        "kind": kind,
        "label": sweep.label(swept or {}),
        "created": time.time(),
        "identity": {},
        "settings": {"seed": 0, "optimizer": {"lr": 0.001}, "log_every": 10},
        "data": {"digits": "0123abcd"},
        "versions": {"torch": "2.14.0"},
        "model": {"name": "ViT-Ti/4", "family": "vit", "parameters": 1000},
        "steps": 100,
        "train_samples": 1000,
        "images_seen": 6400,
        "flops": 1e12,
        "source": None,
        "log_model": False,
        "register": None,
    }


def log_losses(folder, steps, shift=0.0):
    """One journal segment in which step n ends n seconds after EPOCH, with a loss of 1 / n + shift."""
    journal.write_segment(folder, [journal.Record(n, EPOCH + n, {"train/loss": 1 / n + shift}) for n in steps])


def data_files(commit):
    """The files that hold a checkpoint's tensors."""
    names = checkpoint_store.file_sizes(commit.location)
    return [storage.join(commit.location, name) for name in sorted(names) if name.endswith((".bin", ".distcp"))]
