"""The steps of a `curate` stage: embed, work out each image's columns, decide, and write the table."""

from collections.abc import Sequence

import numpy as np

from vitrail.cluster import storage
from vitrail.jobs.output import curated, privacy
from vitrail.jobs.task import Progress
from vitrail.jobs.worker.curation import columns, pictures, twins
from vitrail.jobs.worker.curation.on_disk import array_on_disk
from vitrail.jobs.worker.curation.pool import Pool, embed
from vitrail.jobs.worker.curation.shared_work import SharedWork, read_batch
from vitrail.jobs.worker.curation.table import write_table
from vitrail.jobs.worker.curation.verdicts import KEPT, REASONS, Verdicts, decide
from vitrail.jobs.worker.parts import Rows
from vitrail.jobs.worker.scoring import Scorer
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.sampling.masks import SampleMask, packed
from vitrail.pipeline.sampling.slices import CHUNK

_Stored = list[tuple[str, dict[str, str]]]  # folders of columns, each with the new names of some


def curate(
    scorer: Scorer, data: Dataset, against: Sequence[Dataset], rules: curated.Rules, table: str
) -> dict[str, float]:
    """Write the table at `table`, with its mask and pictures. Return the metrics, which only rank 0 has."""
    task, context = scorer.task, scorer.context
    readers = context.world.broadcast(
        privacy.readers_of([data, *against], table) if context.world.is_main else storage.OWNER
    )
    embedded = [embed(scorer, dataset, readers) for dataset in (data, *against)]
    pool = Pool(embedded)
    stored = _work_out(pool, SharedWork(context, readers), rules, storage.join(task.folder, "shuffle"))
    if not context.world.is_main:
        return {}

    def advance(done: int) -> None:
        context.on_batch()
        context.reporter.report(Progress("writing the table", -(-done // CHUNK), -(-data.samples // CHUNK)))

    by_image = _gathered(pool, stored)
    verdicts = decide(rules, by_image, task.seed)
    for name, png in pictures.draw(pool, verdicts, by_image).items():
        storage.write(storage.join(task.folder, privacy.PICTURES, f"{curated.PICTURES}{name}.png"), png, readers)
    kept = (ids[verdicts.reasons[at * CHUNK :][:CHUNK] == KEPT] for at, ids in enumerate(data.chunks()))
    metrics = _metrics(verdicts, rules)
    counts = {name: metrics[name] for name in ("kept", "leaks", "count")}
    SampleMask.write(curated.mask_beside(table), packed(data.index.samples, kept), **counts)
    write_table(table, pool, verdicts, by_image, advance)
    return metrics


def _work_out(pool: Pool, work: SharedWork, rules: curated.Rules, scratch: str) -> _Stored:
    """Store the columns that the rules need. None depends on a threshold, so other thresholds reuse them."""
    own, data = Pool(pool.embedded[:1]), pool.data
    stored: _Stored = [(columns.summarise(own, work), {})]
    if rules.duplicates is True or len(pool.embedded) > 1:
        stored.append((twins.find_copies(pool, work, scratch), {"twin": "copy_of"}))
    if not isinstance(rules.duplicates, bool):
        stored.append((twins.find_nearest(own, work, scratch), {"twin": "nearest"}))
    if rules.balance:
        stored.append((columns.cluster(own, work), {}))
    if data.classes > 1 and not data.multi_label:
        stored.append((columns.score_labels(own, work), {}))
    return stored


def _gathered(pool: Pool, stored: _Stored) -> Rows:
    """Return the stored columns whole. A later folder's column replaces an earlier one of its name."""
    whole: Rows = {}
    for folder, new_names in stored:
        for block in range(pool.data_blocks):
            for name, column in read_batch(folder, block).items():
                if not block:
                    whole[new_names.get(name, name)] = array_on_disk(pool.data.samples, column.dtype)
                whole[new_names.get(name, name)][block * pool.block_size :][: len(column)] = column
    return whole


def _metrics(verdicts: Verdicts, rules: curated.Rules) -> dict[str, float]:
    """Return the counts: of all images, of those kept, of copies and leaks, and of each other reason that applies."""
    counts = {metric: int(np.count_nonzero(verdicts.dropped_as(reason))) for reason, metric in REASONS.items()}
    asked = {
        "wrong_labels": rules.wrong_labels == "drop",
        "poor_captions": rules.caption_match,
        "surplus": rules.balance,
    }
    metrics = {"count": len(verdicts.reasons), "kept": len(verdicts.reasons) - sum(counts.values())}
    metrics |= {name: counts.pop(name) for name in ("duplicates", "leaks")}
    return metrics | {name: count for name, count in counts.items() if count or asked.get(name)}
