"""Where each trial's results lie: `stages/<stage>/<n>`, found again by identity and never overwritten."""

import dataclasses
import importlib.metadata
import platform
import time
import uuid
from collections.abc import Iterator
from typing import Any

import vitrail
from vitrail import job_keys
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.driver import extension
from vitrail.jobs.driver.identity import DEFAULTS, Identity, differences, stored_identity
from vitrail.jobs.output import best_file, journal, scores, trial_file
from vitrail.jobs.settings.trials import Trial
from vitrail.jobs.task import Task
from vitrail.model.families.external import source_digests
from vitrail.model.training import checkpoint_store
from vitrail.model.weights.store import CARD_FILE, open_weights


def weights_of(folder: str) -> str | None:
    """Return the location of the trial's weights, or None if its training has not finished."""
    weights = storage.join(folder, "weights")
    return weights if storage.exists(storage.join(weights, CARD_FILE)) else None


def remaining(task: Task) -> Task | None:
    """Return the task without the work that its folder already holds, or None if nothing is left to do."""
    if task.training:
        weights = weights_of(task.folder)
        if not weights:
            return task
        steps = best_file.read(task.folder).get("best_step", task.steps)
        task = dataclasses.replace(task, training=None, source=open_weights(weights), steps=steps)
    _, task = scores.stored(task)
    return task if task.scorings else None


class StageFolders:
    """The numbered trial folders of one stage, and the record (`trial.json`) that each holds."""

    def __init__(self, output: str, stage: str) -> None:
        self._output, self._stage = output, stage
        self._root = storage.join(output, "stages", stage)
        numbers = sorted((int(name) for name in storage.names(self._root) if name.isdecimal()), reverse=True)
        self._next = max(numbers, default=0) + 1
        newest_first = (storage.join(self._root, str(number)) for number in numbers)
        self._records = {folder: trial_file.read(folder) for folder in newest_first if trial_file.exists(folder)}
        self._assigned: list[str] = []

    def assign(self, wanted: list[tuple[Trial, Identity]], restart: bool, refuse: bool = True) -> list[str]:
        """Return a folder for each trial: the one with the same identity, or else a new name.

        With `restart`, folders that match or are unfinished are retired first. With `refuse`, a trial that would leave
        unfinished training behind raises `UserError`.
        """
        if restart:
            self._retire(wanted)
        free = [folder for folder, record in self._records.items() if not record.get("retired")]
        folder_of: dict[int, str] = {}
        for same_label in (True, False):  # two trials may differ only in what is no part of an identity
            for i, (trial, identity) in enumerate(wanted):
                if i in folder_of:
                    continue
                for folder in free:
                    record = self._records[folder]
                    if (not same_label or record["label"] == trial.label) and not _changes(record, trial, identity):
                        folder_of[i] = folder
                        free.remove(folder)
                        break
        for i, (trial, identity) in enumerate(wanted):
            if i not in folder_of:
                if refuse:
                    self._refuse_to_abandon(trial, identity, free)
                folder_of[i] = storage.join(self._root, str(self._next))
                self._next += 1
        self._assigned = [folder_of[i] for i in range(len(wanted))]
        return self._assigned

    def other_runs(self, trial: Trial, identity: Identity, folder: str) -> list[extension.EarlierRun]:
        """Return the stage's other runs, whose checkpoints a `wsd` trial may go on from.

        A trial is extended only once, so that a copy which was deleted as damaged stays deleted.
        """
        if not extension.begins_alike(identity, ()) or "extends_from_step" in self._records.get(folder, {}):
            return []
        return [
            extension.EarlierRun(other, record["identity"], _changes(record, trial, identity), other in self._assigned)
            for other, record in self._records.items()
            if other != folder and not record.get("retired") and record.get("extendable", True)
        ]

    def extend(self, trial: Trial, folder: str) -> None:
        """Copy into the trial's folder the furthest checkpoint of use from another `wsd` run, if there is one."""
        identity = self._records[folder]["identity"]
        if step := extension.extend(trial.title, folder, identity, self.other_runs(trial, identity, folder)):
            self.note(folder, extends_from_step=step)

    def has_label(self, label: str) -> bool:
        """Return whether a trial with this label has ever had a folder."""
        return any(record["label"] == label for record in self._records.values())

    def under_older_defaults(self, label: str) -> dict[str, Any] | None:
        """Return the trial's newest record from older defaults, unless it has since finished under today's."""
        records = {
            folder: record
            for folder, record in self._records.items()
            if record["label"] == label and not record.get("retired")
        }
        older = [folder for folder, record in records.items() if record.get("defaults") != DEFAULTS]
        if not older or any(not records[folder]["steps"] or weights_of(folder) for folder in records.keys() - older):
            return None
        return records[older[0]]

    def changes(self, trial: Trial, identity: Identity) -> tuple[list[str], bool]:
        """Return the keys that differ from the trial's last run, and whether that run is unfinished and so blocks."""
        free = [
            folder
            for folder, record in self._records.items()
            if not record.get("retired") and folder not in self._assigned
        ]
        abandoned = self._abandoned(trial, identity, free)
        blocking = next((folder for folder in abandoned if not self._is_taken_over(folder, trial, identity)), None)
        last = blocking or next((folder for folder in free if self._records[folder]["label"] == trial.label), None)
        changed_keys = list(_changes(self._records[last], trial, identity)) if last else []
        return changed_keys, bool(blocking)

    def divergence(self, folder: str) -> str | None:
        """Return the message that the trial diverged with, or None. Running it again would only diverge again."""
        return self._records.get(folder, {}).get("diverged")

    def note(self, folder: str, **fields: Any) -> None:
        """Set fields of a folder's record, and write `trial.json` if any has changed."""
        record = self._records.setdefault(folder, {"id": uuid.uuid4().hex, "created": time.time()})
        if any(key not in record or record[key] != value for key, value in fields.items()):
            record.update(fields)
            trial_file.write(folder, record)

    def describe(self, trial: Trial, task: Task, identity: Identity) -> None:
        """Record what a trial is, for reuse, MLflow and reports."""
        settings = job_keys.plain(trial.settings) | trial.settings.resolved(task)
        source = task.source.location if task.source else None
        if source and trial.parent:
            source = source.removeprefix(f"{self._output}/").removesuffix("/weights")
        architecture = task.card.architecture
        self.note(
            task.folder,
            stage=trial.stage,
            kind=trial.settings.kind,
            label=trial.label,
            identity=identity,
            defaults=DEFAULTS,
            code=source_digests(architecture.factory),
            settings=settings,
            data={dataset.name: dataset.index.digest for dataset in task.datasets},
            versions=self._records.get(task.folder, {}).get("versions") or _versions(),
            model={"name": architecture.name, "family": architecture.family, "parameters": trial.parameters},
            steps=task.steps,
            train_samples=task.training.sampler.samples if task.training else 0,
            images_seen=trial.images_seen,
            flops=self._records.get(task.folder, {}).get("flops", 0),  # see `note_flops`
            source=source,
            log_model=bool(settings.get("log_model") or settings.get("register")),
            register=settings.get("register"),
        )

    def note_flops(self, trial: Trial, folder: str, per_image: int | None = None) -> None:
        """Record a trial's FLOPs, once. A worker reports them, since counting here would take importing torch."""
        if trial.images_seen and not self._records[folder]["flops"]:
            self.note(folder, flops=per_image * trial.images_seen if per_image else trial.flops)

    def _retire(self, wanted: list[tuple[Trial, Identity]]) -> None:
        """Keep the `wanted` trials from reusing, resuming or extending anything that the stage has stored."""
        for folder, record in self._records.items():
            is_wanted = any(not _setting_changes(record, trial, identity) for trial, identity in wanted)
            if is_wanted or self._is_unfinished(folder):
                self.note(folder, retired=True)
            elif any(extension.begins_alike(identity, _changes(record, trial, identity)) for trial, identity in wanted):
                self.note(folder, extendable=False)

    def _is_unfinished(self, folder: str) -> bool:
        """Return whether the folder holds training that could be resumed."""
        record = self._records[folder]
        if not record["steps"] or record.get("taken_over") or self.divergence(folder) or weights_of(folder):
            return False
        return bool(checkpoint_store.latest(storage.join(folder, "checkpoints")) or journal.segments(folder))

    def _abandoned(self, trial: Trial, identity: Identity, free: list[str]) -> Iterator[str]:
        """Yield the folders of unfinished training that the trial would leave behind."""
        for folder in free:
            record = self._records[folder]
            follows_a_change = trial.follows.keys() & _changes(record, trial, identity)
            if record["label"] == trial.label and not follows_a_change and self._is_unfinished(folder):
                yield folder

    def _is_taken_over(self, folder: str, trial: Trial, identity: Identity) -> bool:
        """Return whether a longer `wsd` run goes on with all that the folder has done."""
        record = self._records[folder]
        is_alike = extension.begins_alike(identity, _changes(record, trial, identity))
        return is_alike and extension.takes_over(identity, folder, record["identity"])

    def _refuse_to_abandon(self, trial: Trial, identity: Identity, free: list[str]) -> None:
        for folder in self._abandoned(trial, identity, free):
            if self._is_taken_over(folder, trial, identity):
                self.note(folder, taken_over=True)
                continue
            changes = _changes(self._records[folder], trial, identity)
            lines = "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())
            remedy = "Undo the change"
            if self._records[folder].get("defaults") != DEFAULTS:
                remedy += ", or give the keys that `vitrail plan` prints for changed defaults,"
            raise UserError(
                f"Stage {trial.title} is unfinished, and its settings or data have changed:{lines}\n"
                f"{remedy} to resume it, or start it afresh with --restart {self._stage}. "
                f"What it has done stays in {folder}."
            )


def _changes(record: dict[str, Any], trial: Trial, identity: Identity) -> dict[str, tuple[Any, Any]]:
    """Return the (old, new) values of the settings and the user's code that differ from the record.

    The code's digests are stored apart from the identity, so a record that has none still matches.
    """
    old, new = record.get("code", {}), source_digests(trial.task.card.architecture.factory)
    edits = {f"the code of {name}": (old[name], new[name]) for name in new if old.get(name, new[name]) != new[name]}
    return _setting_changes(record, trial, identity) | edits


def _setting_changes(record: dict[str, Any], trial: Trial, identity: Identity) -> dict[str, tuple[Any, Any]]:
    return differences(stored_identity(record, identity, trial.task.card), identity)


def _versions() -> dict[str, str]:
    names = "torch", "ray", "numpy", "pillow", "timm", "transformers"
    libraries = {name: importlib.metadata.version(name) for name in names}
    return {"vitrail": vitrail.__version__, "python": platform.python_version(), **libraries}
