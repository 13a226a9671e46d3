"""The commands for data at rest: pack, index and inspect."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from vitrail.cluster.errors import UserError, counted

if TYPE_CHECKING:
    from vitrail.pipeline.index.reader import Index
    from vitrail.pipeline.sources.shards import Source

Shards = Annotated[list[str], typer.Argument(help="A folder, a file, a glob or a brace pattern; a path or a URL.")]
ImageField = Annotated[
    str | None, typer.Option("--image", help="The image's field. Default: jpg, png, webp and so on.")
]
LabelField = Annotated[str | None, typer.Option("--label", help="The label's field: cls, npy or json:<field>.")]
Split = Annotated[str | None, typer.Option("--split", help="One split of a folder that holds several.")]
LabelFile = Annotated[str | None, typer.Option("--labels", help="A Parquet, CSV or JSON file of labels by key.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad-shards", help="Go on without missing and damaged shards.")]
Address = Annotated[str | None, typer.Option("--address", help="A Ray cluster to work on: auto or host:port.")]


@contextmanager
def _ray_on_demand(address: str | None) -> Iterator[Callable[[], None]]:
    """Yields a function that starts or joins Ray, which then stays until the block ends."""
    from vitrail.cluster import storage
    from vitrail.cluster.ray.connect import connect

    with ExitStack() as stack:

        @cache
        def start() -> None:
            storage.cache_folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(connect(address, log_file=storage.cache_folder() / "ray.log"))

        if address:
            start()
        yield start


def _source(
    shards: list[str], image: str | None, label: str | None, split: str | None, labels: str | None, skip: bool
) -> "Source":
    from vitrail.cluster import storage
    from vitrail.pipeline.sources.files import resolve_patterns
    from vitrail.pipeline.sources.shards import Source

    return Source(resolve_patterns(shards), image, label, split, storage.resolve(labels) if labels else None, skip)


def _counts(index: "Index") -> str:
    return ", ".join(map(counted, (index.samples, index.classes, index.shard_count), ("sample", "class", "shard")))


def pack(
    src: Annotated[str, typer.Argument(help="Class folders, archives of them, WebDataset shards or Parquet files.")],
    dest: Annotated[str, typer.Argument(help="The folder for the shards; a path or a URL.")],
    max_side: Annotated[int | None, typer.Option(min=1, help="Shrink larger images to this longer side.")] = None,
    shard_size: Annotated[int, typer.Option(min=1, max=1_000_000, help="Most samples in a shard.")] = 10_000,
    seed: Annotated[int, typer.Option(help="The shuffle's seed.")] = 0,
    image: ImageField = None,
    label: LabelField = None,
    address: Address = None,
) -> None:
    """Pack images into shuffled, indexed shards. After a kill, the same command carries on."""
    from vitrail.cluster import storage
    from vitrail.pipeline.pack import packing

    options = packing.PackOptions(max_side, shard_size, seed, image, label)
    with _ray_on_demand(address) as start_ray:
        packed = packing.pack(storage.resolve(src), storage.resolve(dest), options, start_ray, address is not None)
    for folder, packed_index in packed.items():
        print(f"{storage.redact(folder)}: {_counts(packed_index)}")


def index(
    shards: Shards,
    image: ImageField = None,
    label: LabelField = None,
    split: Split = None,
    labels: LabelFile = None,
    skip_bad_shards: SkipBad = False,
    address: Address = None,
) -> None:
    """Build the index beside the shards: one for each split of a folder. Only new and changed shards are read."""
    from vitrail.cluster import storage
    from vitrail.pipeline.index.indexing import open_index
    from vitrail.pipeline.sources.shards import splits_in

    source = _source(shards, image, label, split, labels, skip_bad_shards)
    splits = splits_in(source.shards[0]) if len(source.shards) == 1 and not split else []
    with _ray_on_demand(address) as start_ray:
        for name in splits if len(splits) > 1 else [split]:
            built = open_index(replace(source, split=name), write_under=None, start_ray=start_ray)
            print(f"{f'{name}: ' if name else ''}{_counts(built)}, indexed in {storage.redact(built.folder)}")


def inspect(
    shards: Shards,
    image: ImageField = None,
    label: LabelField = None,
    split: Split = None,
    labels: LabelFile = None,
    skip_bad_shards: SkipBad = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the facts as JSON.")] = False,
    png: Annotated[str | None, typer.Option(help="Draw a contact sheet into this file.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Decode every image. Exit with 2 if any is bad.")] = False,
    address: Address = None,
) -> None:
    """Show what shards hold: counts, class balance, fields, sizes and mixing. Writes nothing beside them."""
    from vitrail.cluster import storage
    from vitrail.jobs.commands.tables import print_facts
    from vitrail.pipeline import inspection
    from vitrail.pipeline.index.indexing import open_index

    source = _source(shards, image, label, split, labels, skip_bad_shards)
    with _ray_on_demand(address) as start_ray:
        found = open_index(source, write_under=str(storage.cache_folder() / "indexes"), start_ray=start_ray)
        facts = inspection.describe(found)
        if verify:
            facts["bad_samples"] = [asdict(bad) for bad in inspection.verify(found, start_ray, address is not None)]
    if as_json:
        print(json.dumps(facts))
    else:
        print_facts(facts)
    if png:
        storage.write(storage.resolve(png), inspection.draw(found))
        print(f"Drew {png}", file=sys.stderr)
    if bad := facts.get("bad_samples"):
        raise UserError(
            f"{len(bad):,} of {found.samples:,} images cannot be decoded; the first is {bad[0]['key']!r} in "
            f"{bad[0]['shard']}. Training gives them no weight, up to `max_bad_samples`."
        )
