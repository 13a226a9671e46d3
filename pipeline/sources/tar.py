"""Reading and writing tar archives, strictly and quickly.

`tarfile` takes an archive that is cut in a header or between members for a whole one, and spends most of its time on
fields that do not matter here.
"""

import tarfile
import zlib
from collections.abc import Iterable, Iterator

from vitrail.pipeline.sources.account import Account

BLOCK = 512
LINKS = "links in an archive are not followed. Make it with tar -h --hard-dereference, or unpack it"
MAX_MEMBER_BYTES = 256 << 20
MAX_NESTED_BYTES = 1 << 30
_MAX_HEADER_BYTES = 1 << 20
END = bytes(2 * BLOCK)
_BLANK = tarfile.TarInfo("").tobuf(tarfile.PAX_FORMAT)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])
_ZEROS = bytes(BLOCK)
_COMPRESSED = {
    b"\x1f\x8b": "gzip",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}
_REGULAR, _WITHOUT_DATA = frozenset(b"0\x007"), frozenset(b"123456")
_PAX, _LONG_NAME, _SPARSE, _FOLDER = b"xLS5"


class BadShard(Exception):
    """One shard is damaged or cannot be used. The message is worded to follow the shard's name."""


def member(name: str, data: bytes) -> bytes:
    """Return one file as the bytes of a PAX archive, with no time and no owner, so that they are reproducible."""
    if name.isascii() and len(name) <= 100:
        text, size = name.encode().ljust(100, b"\0"), b"%011o" % len(data)
        checksum = b"%06o" % (_BLANK_SUM + sum(text) + sum(size))
        header = text + _BLANK[100:124] + size + _BLANK[135:148] + checksum + _BLANK[154:]
    else:
        info = tarfile.TarInfo(name)
        info.size = len(data)
        header = info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    return header + data + bytes(-len(data) % BLOCK)


def members(
    chunks: Iterable[bytes], nested: bool = False, account: Account | None = None
) -> Iterator[tuple[str, int, bytes]]:
    """Yield the name, offset and content of each regular file in the archive whose bytes `chunks` yields.

    With `nested`, a member that is a tar file itself has the larger limit. Links and devices go into `account`.
    """
    source = iter(chunks)
    buffer, base, at = b"", 0, 0  # `buffer[0]` is byte `base` of the archive, and `buffer[at]` starts a header
    long_name: bytes | None = None
    long_size: int | None = None
    while True:
        if at + BLOCK > len(buffer):
            buffer, base, at = _refill(buffer[at:], source, BLOCK), base + at, 0
            if len(buffer) < BLOCK:
                _refuse_other_formats(buffer, base)
                if buffer:
                    where = "in a header"
                elif base:
                    where = "between members"
                else:
                    where = "to nothing"
                raise BadShard(f"is cut {where}, at byte {base + len(buffer):,}")
        header = buffer[at : at + BLOCK]
        try:
            # Adler-32's low half is one plus the sum of the bytes, modulo 65521. The field itself counts as spaces.
            stated = header[148:156]
            if ((zlib.adler32(header) & 0xFFFF) + 255 - sum(stated) - int(stated.strip(b"\0 "), 8)) % 65521:
                raise ValueError
            size = int(header[124:136].strip(b"\0 ") or b"0", 8) if header[124] < 128 else 1 << 33
            if size < 0:
                raise ValueError
        except ValueError:
            if header == _ZEROS and long_name is None:
                _expect_zeros(buffer[at:], source, base + at)
                return
            _refuse_other_formats(header, base + at)
            raise BadShard(
                f"has a damaged header at byte {base + at:,}" if base + at else "is not a tar file"
            ) from None
        kind = header[156]
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if kind in _REGULAR:
            name = long_name or name
            if long_size is not None:
                size = long_size
        elif kind in _WITHOUT_DATA:
            size = 0
            if account and kind != _FOLDER:
                account.pass_over((long_name or name).decode("utf-8", "backslashreplace"), LINKS)
        if size > _MAX_HEADER_BYTES:
            limit = MAX_NESTED_BYTES if nested and name.endswith(b".tar") else MAX_MEMBER_BYTES
            limit = _MAX_HEADER_BYTES if kind in (_PAX, _LONG_NAME) else limit
            if size > limit:
                raise past_limit(name.decode("utf-8", "replace"), limit)
        length = BLOCK + (size + BLOCK - 1) // BLOCK * BLOCK
        if at + length > len(buffer):
            buffer, base, at = _refill(buffer[at:], source, length), base + at, 0
            if len(buffer) < length:
                raise BadShard(f"is cut inside {_text(name)}, at byte {base + len(buffer):,}")
        data = buffer[at + BLOCK : at + BLOCK + size]
        if kind in _REGULAR:
            yield name.decode("utf-8", "backslashreplace"), base + at + BLOCK, data
            long_name = long_size = None
        elif kind == _PAX:
            long_name, long_size = _pax(data, base + at)
        elif kind == _LONG_NAME:
            long_name = data.partition(b"\0")[0]
        elif kind == _SPARSE:
            raise BadShard(f"has a sparse member, {_text(name)}. Make it again without tar's --sparse")
        elif kind in _WITHOUT_DATA:
            long_name = long_size = None
        at += length


def past_limit(name: str, limit: int) -> BadShard:
    """Return the error for a member that is larger than `limit` bytes."""
    return BadShard(f"has a member, {name[:200]!r}, past the limit of {limit >> 20} MiB")


def _text(name: bytes) -> str:
    return repr(name.decode("utf-8", "replace")[:200])


def _refill(rest: bytes, source: Iterator[bytes], wanted: int) -> bytes:
    pieces, size = [rest], len(rest)
    while size < wanted and (piece := next(source, None)) is not None:
        pieces.append(piece)
        size += len(piece)
    return b"".join(pieces)


def _pax(data: bytes, offset: int) -> tuple[bytes | None, int | None]:
    """Return the path and size among an extended header's records, each a line `<length> <keyword>=<value>`."""
    if b" path=" not in data and b" size=" not in data and b" GNU.sparse" not in data:
        return None, None
    records = {}
    try:
        while data.strip(b"\0"):
            digits = data[: data.index(b" ")]
            record, data = data[len(digits) + 1 : int(digits)], data[int(digits) :]
            if not digits.isdigit() or not record.endswith(b"\n"):
                raise ValueError
            keyword, value = record[:-1].split(b"=", 1)
            records[keyword] = value
        size = abs(int(records[b"size"])) if b"size" in records else None
    except ValueError:
        raise BadShard(f"has a damaged extended header at byte {offset:,}") from None
    if any(keyword.startswith(b"GNU.sparse") for keyword in records):
        raise BadShard(f"has a sparse member at byte {offset:,}. Make it again without tar's --sparse")
    return records.get(b"path"), size


def _refuse_other_formats(start: bytes, offset: int) -> None:
    for magic, name in _COMPRESSED.items():
        if offset == 0 and start.startswith(magic):
            raise BadShard(f"is compressed ({name}), so it cannot be read by offset. Convert it with `vitrail pack`")


def _expect_zeros(rest: bytes, source: Iterator[bytes], offset: int) -> None:
    """Raise BadShard unless only zeros follow the block of zeros that ends an archive.

    With data after it, that block is a hole, and samples would be lost in silence.
    """
    piece: bytes | None = rest
    while piece is not None:
        if piece.count(0) != len(piece):
            raise BadShard(
                f"has data after the end-of-archive mark at byte {offset:,}. It is damaged, or is several archives "
                "joined with cat: unpack those with `tar -i -xf`, and make one archive of the files"
            )
        piece = next(source, None)
