"""The commands for data at rest: pack, index and inspect."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from vitrail.errors import UserError, counted

if TYPE_CHECKING:
    from vitrail.pipeline.index.reader import Index
    from vitrail.pipeline.pack.options import PackOptions
    from vitrail.pipeline.sources.shards import Source

PackSource = Annotated[str, typer.Argument(help="A folder of images, archives, WebDataset shards or Parquet files.")]
Shards = Annotated[list[str], typer.Argument(help="A folder, a file, a glob or a brace pattern; a path or a URL.")]
ImageField = Annotated[
    str | None, typer.Option("--image", help="The image's field. Default: jpg, png, webp and so on.")
]
LabelField = Annotated[
    list[str] | None,
    typer.Option(
        "--label", help="none, or the label's field (cls, npy, json:<field>) or column. One-hot columns as a,b,c."
    ),
]
CaptionField = Annotated[
    str | None, typer.Option("--caption", help="Where the captions are: txt, json:<field> or a column.")
]
Split = Annotated[str | None, typer.Option("--split", help="One split of a folder or label file that holds several.")]
LabelFile = Annotated[
    str | None, typer.Option("--labels", help="A CSV, Excel, JSON or Parquet file of labels by image.")
]
KeyColumn = Annotated[str | None, typer.Option("--key", help="The label file's column that names the images.")]
LabelSeparator = Annotated[
    str | None, typer.Option("--label-separator", help="What parts several names in one label: '|', space or none.")
]
Layout = Annotated[str | None, typer.Option("--layout", help="Which folders are what, such as '{split}/*/{class}'.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad-shards", help="Go on without missing and damaged shards.")]
BitDepth = Annotated[
    int | None, typer.Option("--bit-depth", min=1, max=32, help="The bits that deep images really use, such as 12.")
]
AllowLeftOut = Annotated[
    bool, typer.Option("--allow-left-out", help="Go on although a class or over 5% of the images would be left out.")
]
Address = Annotated[str | None, typer.Option("--address", help="A Ray cluster to work on: auto or host:port.")]


@contextmanager
def _ray_on_demand(address: str | None) -> Iterator[Callable[[], None]]:
    """Yield a function that starts or joins Ray, which then stays until the block ends."""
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


def reading_options(
    image: str | None = None,
    label: list[str] | None = None,
    labels: str | None = None,
    key: str | None = None,
    label_separator: str | None = None,
    layout: str | None = None,
    allow_left_out: bool = False,
    caption: str | None = None,
) -> "PackOptions":
    """Return the command line's options for reading a source as `PackOptions`."""
    from vitrail.cluster import storage
    from vitrail.pipeline.pack.options import PackOptions

    if label_separator == "":
        raise UserError("--label-separator is empty. Give the character, or the word space or none.")
    return PackOptions(
        image=image,
        label=(label[0] if len(label) == 1 else tuple(label)) if label else None,
        labels=storage.resolve(labels) if labels else None,
        key=key,
        label_separator=label_separator,
        layout=layout,
        allow_left_out=allow_left_out,
        caption=caption,
    )


def _source(shards: list[str], split: str | None, skip: bool, reading: "PackOptions") -> "Source":
    from vitrail.pipeline.sources.files import resolve_patterns
    from vitrail.pipeline.sources.shards import Source

    patterns = resolve_patterns(shards)
    return Source(
        patterns,
        reading.image,
        reading.label,
        split,
        reading.labels,
        skip,
        reading.key,
        reading.label_separator,
        reading.allow_left_out,
        reading.caption,
    )


def _counts(index: "Index") -> str:
    return ", ".join(map(counted, (index.samples, index.classes, index.shard_count), ("sample", "class", "shard")))


def pack(
    src: PackSource,
    dest: Annotated[str | None, typer.Argument(help="The folder for the shards; a path or a URL.")] = None,
    max_side: Annotated[int | None, typer.Option(min=1, help="Shrink larger images to this longer side.")] = None,
    shard_size: Annotated[int, typer.Option(min=1, max=1_000_000, help="Most samples in a shard.")] = 10_000,
    seed: Annotated[int, typer.Option(help="The shuffle's seed.")] = 0,
    image: ImageField = None,
    label: LabelField = None,
    caption: CaptionField = None,
    labels: LabelFile = None,
    key: KeyColumn = None,
    label_separator: LabelSeparator = None,
    layout: Layout = None,
    allow_left_out: AllowLeftOut = False,
    bit_depth: BitDepth = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show the splits and classes. Needs no DEST.")
    ] = False,
    address: Address = None,
) -> None:
    """Pack images into shuffled, indexed shards. After a kill, the same command carries on."""
    from vitrail.cluster import storage
    from vitrail.jobs.commands.facts import print_survey
    from vitrail.pipeline.pack import packing, survey
    from vitrail.pipeline.sources.files import resolve_patterns

    reading = reading_options(image, label, labels, key, label_separator, layout, allow_left_out, caption)
    options = replace(reading, max_side=max_side, shard_samples=shard_size, seed=seed, bit_depth=bit_depth)
    if bit_depth and not max_side:
        print("The images are packed as they are, so a job's dataset needs `bit_depth` too.", file=sys.stderr)
    source = storage.resolve(src)
    if not storage.exists(source):
        source = "::".join(resolve_patterns([src]))
    if dry_run:
        source_survey = survey.survey(source, options, [storage.resolve(dest)] if dest else [])
        print_survey(source_survey, most=None)
        source_survey.account.warn(source)
        return
    if dest is None:
        raise UserError("Give DEST, the folder for the shards, or --dry-run.")
    with _ray_on_demand(address) as start_ray:
        packed = packing.pack(source, storage.resolve(dest), options, start_ray, address is not None, print_survey)
    for folder, packed_index in packed.items():
        print(f"{storage.redact(folder)}: {_counts(packed_index)}")


def index(
    shards: Shards,
    image: ImageField = None,
    label: LabelField = None,
    caption: CaptionField = None,
    split: Split = None,
    labels: LabelFile = None,
    key: KeyColumn = None,
    label_separator: LabelSeparator = None,
    skip_bad_shards: SkipBad = False,
    allow_left_out: AllowLeftOut = False,
    address: Address = None,
) -> None:
    """Build the index beside the shards: one for each split of a folder. Only new and changed shards are read."""
    from vitrail.cluster import storage
    from vitrail.pipeline.index.caption_indexing import open_captions
    from vitrail.pipeline.index.indexing import open_index
    from vitrail.pipeline.sources.splits import splits_in

    reading = reading_options(
        image, label, labels, key, label_separator, allow_left_out=allow_left_out, caption=caption
    )
    source = _source(shards, split, skip_bad_shards, reading)
    splits = splits_in(source.shards[0]) if len(source.shards) == 1 and not split else []
    with _ray_on_demand(address) as start_ray:
        for name in splits if len(splits) > 1 else [split]:
            built = open_index(replace(source, split=name), write_under=None, start_ray=start_ray)
            captions = open_captions(replace(source, split=name), built, write_under=None, start_ray=start_ray)
            counts = _counts(built) + (f", {built.samples - captions.empty:,} with captions" if captions else "")
            print(f"{f'{name}: ' if name else ''}{counts}, indexed in {storage.redact(built.folder)}")


def inspect(
    shards: Shards,
    image: ImageField = None,
    label: LabelField = None,
    caption: CaptionField = None,
    split: Split = None,
    labels: LabelFile = None,
    key: KeyColumn = None,
    label_separator: LabelSeparator = None,
    skip_bad_shards: SkipBad = False,
    allow_left_out: AllowLeftOut = False,
    bit_depth: BitDepth = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the facts as JSON.")] = False,
    png: Annotated[str | None, typer.Option(help="Draw a contact sheet into this file.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Decode every image. Exit with 2 if any is bad.")] = False,
    address: Address = None,
) -> None:
    """Show what shards hold: counts, class balance, fields, sizes and mixing. Writes nothing beside them."""
    from vitrail.cluster import storage
    from vitrail.jobs.commands.facts import print_facts
    from vitrail.jobs.output import drawings
    from vitrail.pipeline import inspection
    from vitrail.pipeline.index.caption_indexing import open_captions
    from vitrail.pipeline.index.indexing import find_index

    reading = reading_options(
        image, label, labels, key, label_separator, allow_left_out=allow_left_out, caption=caption
    )
    source = _source(shards, split, skip_bad_shards, reading)
    if png:
        drawings.check_free(storage.resolve(png))
    with _ray_on_demand(address) as start_ray:
        cache_folder = str(storage.cache_folder() / "indexes")
        shard_index, account = find_index(source, write_under=cache_folder, start_ray=start_ray)
        captions = open_captions(source, shard_index, write_under=cache_folder, start_ray=start_ray)
        try:
            inspection.check_depth(shard_index, bit_depth)
        except UserError as error:
            if png or verify or bit_depth:
                raise
            account.doubt(str(error))  # the counts are right all the same
        facts = inspection.describe(shard_index, bit_depth, captions)
        if verify:
            failures = inspection.verify(shard_index, start_ray, bool(address), account, bit_depth)
            if captions and not shard_index.classes:  # with labels, they can be learnt from all the same
                failures += inspection.without_captions(shard_index, captions)
            facts["bad_samples"] = [asdict(failure) for failure in failures]
    account.warn(source)
    facts["warnings"] = account.warnings
    if as_json:
        print(json.dumps(facts))
    else:
        print_facts(facts)
    if png:
        shard_urls = (shard_index.shard_url(number) for number in range(shard_index.shard_count))
        readers = storage.readers_of(shard_urls, storage.resolve(png))
        drawings.save(storage.resolve(png), inspection.draw(shard_index, bit_depth, captions), readers)
        print(f"Drew {png}", file=sys.stderr)
    if bad := facts.get("bad_samples"):
        raise UserError(
            f"{len(bad):,} of {shard_index.samples:,} images cannot be decoded; the first is {bad[0]['key']!r} in "
            f"{bad[0]['shard']}. Training gives them no weight, up to `max_bad_samples`."
        )
