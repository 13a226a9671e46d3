"""What a folder's name says about its part in a dataset."""

import re
from collections.abc import Collection

from vitrail.pipeline.sources.splits import is_split_name, role_of

_UNLABELLED = r"(un|not)[_ -]?(labell?ed|sorted|classified|annotated|supervised)|no[_ -]?labels?|to[_ -]?(sort|label)"
_EXTRA = r"samples?|examples?|docs?|assets|thumb(nail)?s|(seg_)?pred(ict(ion)?s?)?"
_IMAGES = r"(all|raw|jpe?g)?[_ -]?(images?|imgs?|data|files)|all"
_ANNOTATIONS = r"masks?|annotations?|labels?|segmentations?|ground[_ -]?truths?|gt"
_EITHER = r"(all|raw|jpe?g)?[_ -]?(photos?|pictures?)|unknown"  # classes in some datasets
_FURTHER_SPLITS = r"h[eo]ld[_ -]?out|extra|external|unseen|query|gallery"
_PART = r"(part|batch|chunk|shard|fold|images?|data)[_ -]?\d+|00\d{3}"
_SITE = r"site|hospital|clinic|cent(er|re)|lab|location|cam(era)?|scanner|device|source|domain|part|batch|day|patient"
_GROUP = rf"{_SITE}|subject|person|case|session|trip|run|video|clip|scene|slide|series"
_CLASS = r"c|cl|cls|class|label|category|grade|type|stage|level|n"


def _fits(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name.lower()) is not None


def is_unlabelled(name: str) -> bool:
    """Return whether a name says that the images have no labels, as `unlabeled` and `to_sort` do."""
    return _fits(rf"_?({_UNLABELLED})([_ -]?(images?|data|set))?", name)


def is_extra(name: str) -> bool:
    """Return whether such a folder often comes with a dataset, and holds none of its classes."""
    return _fits(_EXTRA, name)


def is_images(name: str) -> bool:
    """Return whether a name says only that the folder holds images, as `images` and `raw_data` do."""
    return _fits(_IMAGES, name)


def is_annotation(name: str) -> bool:
    """Return whether a name is that of a folder of annotations, such as `masks` or `labels`."""
    return _fits(_ANNOTATIONS, name)


def is_further_split(name: str) -> bool:
    """Return whether a name is that of a split other than train, val and test, such as `holdout` or `gallery`."""
    return _fits(_FURTHER_SPLITS, name)


def is_placeholder(name: str) -> bool:
    """Return whether a name says that the folder holds images, or which split, and not what they show."""
    return _fits(f"{_EXTRA}|{_IMAGES}|{_ANNOTATIONS}|{_EITHER}", name) or is_unlabelled(name) or is_split_name(name)


def may_be_class(name: str) -> bool:
    """Return whether a name is a class when other classes lie beside it, as `train`, `mask` and `unknown` are."""
    held_out = is_split_name(name) and role_of(name) != "train"
    return not (held_out or is_unlabelled(name) or is_extra(name) or is_images(name))


def are_parts(names: Collection[str]) -> bool:
    """Return whether folders are numbered as the pieces of a download are."""
    return all(_fits(_PART, name) for name in names)


def are_sites(names: Collection[str]) -> bool:
    """Return whether folders say where their images come from, as `siteA` and `camera_2` do."""
    return all(_fits(rf"({_SITE})[_ -]?(\d+|[a-z])", name) for name in names)


def are_groups(names: Collection[str]) -> bool:
    """Return whether folders are patients, days, videos or the like, which lie within classes."""
    numbered = rf"({_GROUP})[_ -]?[a-z]|(?!({_CLASS})[_ -]?\d)[a-z]+[_ -]?\d+|\d{{3}}[\d_.-]*"
    return all(_fits(numbered, name) for name in names)
