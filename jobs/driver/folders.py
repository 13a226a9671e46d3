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
    """Where the trial's weights are, if its training has finished."""
    weights = storage.join(folder, "weights")
    return weights if storage.exists(storage.join(weights, CARD_FILE)) else None


def remaining(task: Task) -> Task | None:
    """What is left to do, going by what the folder holds."""
    if task.training:
        if not (weights := weights_of(task.folder)):
            return task
        steps = best_file.read(task.folder).get("best_step", task.steps)
        task = dataclasses.replace(task, training=None, source=open_weights(weights), steps=steps)
    _, task = scores.stored(task)
    return task if task.scorings else None


class StageFolders:
    """The folders of one stage."""

    def __init__(self, output: str, stage: str) -> None:
        self._output, self._stage = output, stage
        self._root = storage.join(output, "stages", stage)
        numbers = sorted((int(name) for name in storage.names(self._root) if name.isdecimal()), reverse=True)
        self._next = max(numbers, default=0) + 1
        newest_first = (storage.join(self._root, str(number)) for number in numbers)
        self._records = {folder: trial_file.read(folder) for folder in newest_first if trial_file.exists(folder)}
        self._assigned: list[str] = []

    def assign(self, wanted: list[tuple[Trial, Identity]], restart: bool, refuse: bool = True) -> list[str]:
        """Each trial's folder: the one that it had before, or else a new name."""
        if restart:
            for folder, record in self._records.items():
                is_wanted = any(not _setting_changes(record, trial, each) for trial, each in wanted)
                if is_wanted or self._is_unfinished(folder):
                    self.note(folder, retired=True)
                elif any(extension.begins_alike(each, _changes(record, trial, each)) for trial, each in wanted):
                    self.note(folder, extendable=False)
        free = [folder for folder, record in self._records.items() if not record.get("retired")]
        found: dict[int, str] = {}
        for same_label in (True, False):  # two trials may differ only in what is no part of an identity
            for i, (trial, identity) in enumerate(wanted):
                for folder in free if i not in found else ():
                    record = self._records[folder]
                    if (not same_label or record["label"] == trial.label) and not _changes(record, trial, identity):
                        found[i] = folder
                        free.remove(folder)
                        break
        for i, (trial, identity) in enumerate(wanted):
            if i not in found:
                if refuse:
                    self._refuse_to_abandon(trial, identity, free)
                found[i] = storage.join(self._root, str(self._next))
                self._next += 1
        self._assigned = [found[i] for i in range(len(wanted))]
        return self._assigned

    def other_runs(self, trial: Trial, identity: Identity, folder: str) -> list[extension.EarlierRun]:
        """Those that a trial may go on from. It does so once: a copy that was deleted as damaged stays deleted."""
        if not extension.begins_alike(identity, ()) or "extends_from_step" in self._records.get(folder, {}):
            return []
        return [
            extension.EarlierRun(other, record["identity"], _changes(record, trial, identity), other in self._assigned)
            for other, record in self._records.items()
            if other != folder and not record.get("retired") and record.get("extendable", True)
        ]

    def extend(self, trial: Trial, folder: str) -> None:
        identity = self._records[folder]["identity"]
        if step := extension.extend(trial.title, folder, identity, self.other_runs(trial, identity, folder)):
            self.note(folder, extends_from_step=step)

    def has_label(self, label: str) -> bool:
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
        """The keys that differ from the trial's last run, and whether that stops the command, as it is unfinished."""
        free = [
            folder
            for folder, record in self._records.items()
            if not record.get("retired") and folder not in self._assigned
        ]
        left = self._abandoned(trial, identity, free)
        blocking = next((folder for folder in left if not self._is_taken_over(folder, trial, identity)), None)
        last = blocking or next((folder for folder in free if self._records[folder]["label"] == trial.label), None)
        return list(_changes(self._records[last], trial, identity)) if last else [], bool(blocking)

    def divergence(self, folder: str) -> str | None:
        """The message that a trial diverged with. It would only do so again."""
        return self._records.get(folder, {}).get("diverged")

    def note(self, folder: str, **fields: Any) -> None:
        record = self._records.setdefault(folder, {"id": uuid.uuid4().hex, "created": time.time()})
        if any(record.get(key, ...) != value for key, value in fields.items()):
            record.update(fields)
            trial_file.write(folder, record)

    def describe(self, trial: Trial, task: Task, identity: Identity) -> None:
        """Record what a trial is, for reuse, MLflow and reports."""
        settings = job_keys.plain(trial.settings) | trial.settings.resolved(task)
        source = task.source and task.source.location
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

    def _is_unfinished(self, folder: str) -> bool:
        """Whether it holds training that could be carried on."""
        record = self._records[folder]
        if not record["steps"] or record.get("taken_over") or self.divergence(folder) or weights_of(folder):
            return False
        return bool(checkpoint_store.latest(storage.join(folder, "checkpoints")) or journal.segments(folder))

    def _abandoned(self, trial: Trial, identity: Identity, free: list[str]) -> Iterator[str]:
        """The folders of unfinished training that the trial would leave behind."""
        for folder in free:
            record = self._records[folder]
            follows_a_change = trial.follows.keys() & _changes(record, trial, identity)
            if record["label"] == trial.label and not follows_a_change and self._is_unfinished(folder):
                yield folder

    def _is_taken_over(self, folder: str, trial: Trial, identity: Identity) -> bool:
        """Whether a longer `wsd` run goes on with all that the folder has done."""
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
    """A user's code is on record beside the identity, so a trial that has no such record still matches."""
    old, new = record.get("code", {}), source_digests(trial.task.card.architecture.factory)
    edits = {f"the code of {name}": (old[name], new[name]) for name in new if old.get(name, new[name]) != new[name]}
    return _setting_changes(record, trial, identity) | edits


def _setting_changes(record: dict[str, Any], trial: Trial, identity: Identity) -> dict[str, tuple[Any, Any]]:
    return differences(stored_identity(record, identity, trial.task.card), identity)


def _versions() -> dict[str, str]:
    names = "torch", "ray", "numpy", "pillow", "timm", "transformers"
    libraries = {name: importlib.metadata.version(name) for name in names}
    return {"vitrail": vitrail.__version__, "python": platform.python_version(), **libraries}
