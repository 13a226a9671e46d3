"""How a source is read and packed."""

from dataclasses import dataclass

from vitrail.pipeline.sources.labels import LabelSetting

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 10_000
# The options that are dataset keys too.
READING = ("image", "label", "labels", "key", "label_separator", "layout", "allow_left_out", "caption")


@dataclass(frozen=True)
class PackOptions:
    """The options of `vitrail pack`: how a source's images and labels are read, and how shards are written."""

    max_side: int | None = None
    shard_samples: int = SHARD_SAMPLES
    seed: int = 0
    image: str | None = None  # for Parquet, this and `label` are columns
    label: LabelSetting = None
    labels: str | None = None  # an absolute location
    key: str | None = None
    label_separator: str | None = None
    layout: str | None = None
    allow_left_out: bool = False
    bit_depth: int | None = None  # for `max_side`, which stores 8 bits
    caption: str | None = None

    def identity(self) -> dict[str, object]:
        """Return the options that decide what the shards hold."""
        optional = ("allow_left_out", "bit_depth", "caption")
        deciding = {name: value for name, value in vars(self).items() if name not in optional}
        if self.caption:
            deciding["caption"] = self.caption
        return deciding | ({"bit_depth": self.bit_depth} if self.max_side and self.bit_depth else {})
