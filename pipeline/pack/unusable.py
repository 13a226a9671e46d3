"""Files among a source's images that are images too, and cannot be packed."""

from collections.abc import Collection, Iterable

from vitrail.pipeline.sources import kinds
from vitrail.pipeline.sources.account import Account

MISNAMED = "an image whose name does not end as an image's does. Give it its extension"


def is_unusable(path: str, start: bytes) -> bool:
    """Return whether a file with no usable image's name is an image. `start` is its first 12 bytes."""
    return not kinds.is_clutter(path) and (kinds.extension(path) in kinds.UNDECODED or kinds.starts_as_image(start))


def account_for_unusable(
    paths: Iterable[str], stems: Collection[str], account: Account, by_folder: dict[str, int]
) -> None:
    """Count such files as lost, unless an image of the same name is packed, as a camera's JPEG beside its raw file.

    `stems` are the paths of the packed images without their extensions.
    """
    for path in paths:
        stem = path.rpartition(".")[0]
        is_lost = stem not in stems and stem.rpartition(".")[0] not in stems
        account.leave_out("file", kinds.UNDECODED.get(kinds.extension(path), MISNAMED), path, lost=int(is_lost))
        if is_lost:
            folder = path.rpartition("/")[0]
            by_folder[folder] = by_folder.get(folder, 0) + 1
