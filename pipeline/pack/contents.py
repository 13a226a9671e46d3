"""Reading a source through once: its images go into a plan, and all else is accounted for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.pack import inputs, texts
from vitrail.pipeline.pack.containers import catalogue, read_catalogue, read_entries
from vitrail.pipeline.pack.inputs import Container, Entry, Found
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.plan import Origin, Plan
from vitrail.pipeline.pack.unusable import account_for_unusable, is_unusable
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sources import kinds
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import LabelField, is_none, label_fields, read_class_names
from vitrail.pipeline.tasks import StartRay, run_tasks

_READS_AT_ONCE = 256
_NO_IMAGES = (*kinds.TABLES, *kinds.ARCHIVES, *(f".{kind}" for kind in (*kinds.UNDECODED, "xml", "cls", "npy")))


@dataclass
class SourceContents:
    """Everything that one pass over a source found: its images, its label files and its class names.

    A path here starts at the source's root. Where there are several containers, each is a folder in it.
    """

    where: str  # for messages
    plan: Plan
    account: Account = field(default_factory=Account)  # of all but the images and `label_files`
    containers: dict[str, Container] = field(default_factory=dict)
    label_files: dict[str, tuple[str, bytes | None]] = field(default_factory=dict)  # a location, or a name and bytes
    class_names: Sequence[str] | None = None  # that came with the data
    class_names_file: str | None = None  # where they came from, unless that is a Parquet column
    own_labels: bool = False  # whether images bring them: as members, as columns or in a file beside each
    unusable: dict[Origin, int] = field(default_factory=dict)  # how many images of each folder cannot be packed
    missing: list[str] = field(default_factory=list)  # containers, from a numbered series

    def prefix(self, source: str) -> str:
        """Return the folder that a container stands for, with a closing slash. It is empty unless there are several."""
        return f"{self.containers[source].stem}/" if source and len(self.containers) > 1 else ""


def label_member(options: PackOptions) -> LabelField | None:
    """Return the field that `label` names if each image's label lies in a file beside it, or else None."""
    label_is_named = isinstance(options.label, str) and not options.labels and not is_none(options.label)
    return label_fields(options.label)[0] if label_is_named else None


def _start(where: str, found: Found, options: PackOptions, plan: Plan) -> SourceContents:
    contents = SourceContents(where, plan)
    contents.label_files = {path: (file.url, None) for path, file in found.label_files.items()}
    if found.class_names_file and not is_none(options.label):
        contents.class_names = read_class_names(found.class_names_file)
        contents.class_names_file = storage.redact(found.class_names_file)
    return contents


def read_tree(found: Found, options: PackOptions, plan: Plan) -> SourceContents:
    """Add a folder of loose images to `plan`, and return what else the folder holds."""
    if options.image:
        raise UserError(
            f"--image picks a field of shards or a column of Parquet files, and {storage.redact(found.root)} holds "
            "loose images. --layout picks folders."
        )
    contents = _start(storage.redact(found.root), found, options, plan)
    plan.add("", _tree_entries(found, options, contents), in_folders=True)
    return contents


def _tree_entries(found: Found, options: PackOptions, contents: SourceContents) -> Iterator[Entry]:
    account, member = contents.account, label_member(options)
    for listed in inputs.walk(found.root, account, found.without):
        entries, others = [], {}
        for path, file in listed.items():
            if entry := inputs.image_entry(path, file.url, 0, file.size):
                entries.append(entry)
            elif path not in found.label_files:
                others[path] = file
        if member:
            label_paths = {}
            for entry in entries:
                label_path = f"{entry.path}.{member.member}"
                if label_path in others:
                    label_paths[entry.path] = label_path
            labels = dict(
                zip(label_paths, _contents_of([others.pop(path) for path in label_paths.values()]), strict=True)
            )
            account.used += len(labels)
            contents.own_labels |= bool(labels)
            for place, entry in enumerate(entries):
                try:
                    if entry.path in labels:
                        entries[place] = entry._replace(label=member.parse(labels[entry.path], options.label_separator))
                except ValueError as error:
                    raise UserError(f"{contents.where}/{label_paths[entry.path]} is no label: {error}.") from None
        entries = _with_texts(entries, listed, others, options, account)
        _account_for(others, entries, options, contents)
        yield from entries


def _with_texts(
    entries: list[Entry], listed: dict[str, File], others: dict[str, File], options: PackOptions, account: Account
) -> list[Entry]:
    """Return a folder's entries with the captions and fields that lie beside them, which leave `others`."""
    if len(entries) == len(listed):
        return entries
    found = [texts.paths_beside(entry, listed, options) for entry in entries]
    paths = list(dict.fromkeys(path for by_member in found for path in by_member.values()))
    contents = dict(zip(paths, _contents_of([listed[path] for path in paths]), strict=True))
    account.used += sum(others.pop(path, None) is not None for path in paths)
    return [
        texts.with_members(entry, {member: contents[path] for member, path in by_member.items()}, options)
        for entry, by_member in zip(entries, found, strict=True)
    ]


def _contents_of(wanted: list[File], max_bytes: int = 32 << 20) -> Iterator[bytes]:
    """Yield the first `max_bytes` of each file."""
    for start in range(0, len(wanted), _READS_AT_ONCE):
        batch = wanted[start : start + _READS_AT_ONCE]
        pieces = iter(storage.read_ranges([(file.url, 0, min(file.size, max_bytes)) for file in batch if file.size]))
        yield from (next(pieces) if file.size else b"" for file in batch)


def _starts_of(wanted: list[File]) -> list[bytes]:
    """Return the first 12 bytes of each file, which tell whether it is an image."""
    try:
        return list(_contents_of(wanted, 12))
    except PermissionError:  # a stray need not be readable
        return [b""] * len(wanted)


def _account_for(others: dict[str, File], entries: list[Entry], options: PackOptions, contents: SourceContents) -> None:
    """Record why each of a folder's files that is not one of its images is left out."""
    account = contents.account
    stems = {entry.path for entry in entries} if others else ()
    unknown = [path for path in others if not (path.lower().endswith(_NO_IMAGES) or kinds.is_clutter(path))]
    starts = dict(zip(unknown, _starts_of([others[path] for path in unknown]), strict=True))
    unusable = []
    for path, file in others.items():
        kind = kinds.extension(path)
        if is_unusable(path, starts.get(path, b"")):
            unusable.append(path)
        elif file.url == options.labels:
            account.used += 1
        elif kind in ("cls", "npy", "txt") and path.rpartition(".")[0] in stems:
            account.pass_over(path, f"each lies beside an image. If they hold the labels, give --label {kind}")
        elif path.lower().endswith(kinds.TABLES):
            account.pass_over(path, "not an image. If it holds the labels, name it with --labels")
        elif path.lower().endswith(kinds.ARCHIVES):
            account.pass_over(path, "an archive among loose images, which hold more. Unpack it, or pack it alone")
        else:
            account.pass_over(path)
    by_folder: dict[str, int] = {}
    account_for_unusable(unusable, stems, account, by_folder)
    contents.unusable |= {Origin("", folder): count for folder, count in by_folder.items()}


def read_containers(
    found: Found, options: PackOptions, plan: Plan, folder: str, spools: bool, start_ray: StartRay | None
) -> SourceContents:
    """Add the images of archives or Parquet files to `plan`, and return what else they hold.

    Catalogues go into `folder`, and with `spools` so do the contents of compressed files.
    """
    jobs = [(container.file, f"{folder}/{number:06}") for number, container in enumerate(found.containers)]
    problems = []
    with progress("Reading", len(jobs), "files") as advance:
        for problem in run_tasks(partial(catalogue, options, found.readers if spools else None), jobs, start_ray):
            if problem:
                problems.append(problem)
            advance(1)
    if problems:
        listed = "\n".join(f"  {problem}" for problem in sorted(problems))
        raise UserError(f"{len(problems)} of {len(jobs)} files cannot be packed:\n{listed}")
    contents = _start(storage.redact(found.root if len(jobs) > 1 else jobs[0][0].url), found, options, plan)
    contents.containers = {container.name: container for container in found.containers}
    columns: set[tuple[str, str]] = set()
    series = defaultdict[str, set[str]](set)
    for container, (_, stem) in zip(found.containers, jobs, strict=True):
        held, url = read_catalogue(stem), storage.redact(container.file.url)
        if held.class_names and contents.class_names and list(contents.class_names) != held.class_names:
            raise UserError(f"{url} names other classes than the files before it: {some(held.class_names)}.")
        contents.class_names = held.class_names or contents.class_names
        contents.own_labels |= not (held.in_folders or held.is_captioned_only)
        if not held.in_folders:
            above, slash, name = container.name.rpartition("/")
            series[container.split].add(above + slash + re.sub(r"\d+(-of-[^.]*)?", "*", name))
        for group in columns & held.account.left_out.keys():  # each file has the same ones
            del held.account.left_out[group]
        columns |= {group for group in held.account.left_out if group[0] == "column"}
        contents.account.add(held.account, container.name if len(jobs) > 1 and not columns else "")
        for path, text in held.label_files.items():
            contents.label_files[contents.prefix(container.name) + path] = f"{url}/{path}", text.encode("latin-1")
        contents.unusable |= {Origin(container.name, folder): count for folder, count in held.unusable.items()}
        plan.add(container.name, read_entries(stem, held, options), held.in_folders)
    for names in series.values():
        if found.is_folder and len(names) > 1:
            contents.account.doubt(
                f"The files {some(sorted(names))} are packed as one set. For one version, give its pattern."
            )
    return contents
