"""What a file is, by its name: an image, an image that cannot be decoded here, or clutter."""

import re

# An index's name holds the first list, so later formats go into the second.
FIRST_IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "avif", "jfif")
IMAGE_FIELDS = (
    *FIRST_IMAGE_FIELDS,
    *("jp2", "j2k", "jpx", "jpf", "jpe", "mpo", "apng", "pbm", "pnm", "heic", "heif", "hif"),
)
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
SPREADSHEETS = ("xlsx", "xlsm", "xls", "ods")
TABLES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".txt", *(f".{kind}" for kind in SPREADSHEETS))

_UNDECODED = {
    "JPEG XL": ("jxl", "djxl"),
    "camera raw": ("arw cr2 cr3 dng nef orf raf rw2", "darktable-cli"),
    "DICOM": ("dcm dicom", "dcm2pnm, in the window that suits them"),
    "high dynamic range": ("exr hdr", "oiiotool"),
    "SVG, PSD, TGA, PCX or icon": ("svg psd tga pcx ico", "ImageMagick"),
}
UNDECODED = {
    extension: f"{kind} images cannot be decoded. Convert them to JPEG or PNG, as with {tool}"
    for kind, (extensions, tool) in _UNDECODED.items()
    for extension in extensions.split()
}

_SYSTEM = r"__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|#recycle|System Volume Information|lost\+found"
_LITTER = re.compile(rf"\.|(?:{_SYSTEM})\Z")
_IN_LITTER = re.compile(rf"/(?:\.(?!\.?/)|(?:{_SYSTEM})/)")
_IN_SYSTEM_FOLDER = re.compile(rf"/(?:{_SYSTEM}|\.ipynb_checkpoints|\.AppleDouble)/")
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|notice|(md5|sha\d+)sums?)"
    r"(([._-].*)?\.(md|txt|rst|html|pdf|cff|bib))?"
    r"|(eh)?thumbs\.db|desktop\.ini|icon\r|(folder|favicon)\.ico|~\$.*|.*:zone\.identifier|.*\.(md5|sha256|idx)"
    r"|_?info\.json|dataset_infos?\.json|\d+_stats\.json|_success"
    r"|(classnames|nshards|unlabelled|dataset_type|zeroshot_classification_templates)\.txt",
    re.IGNORECASE,
)


def extension(path: str) -> str:
    """Return a file's extension in lower case and without the dot, or an empty string if it has none."""
    _, dot, end = path.rpartition(".")
    return end.lower() if dot and "/" not in end else ""


def is_litter(name: str) -> bool:
    """Return whether a file or folder name is hidden, or is what an operating system leaves behind."""
    return _LITTER.match(name) is not None


def in_system_folder(path: str) -> bool:
    """Return whether a path leads through a folder such as `__MACOSX` or `.ipynb_checkpoints`."""
    return _IN_SYSTEM_FOLDER.search(f"/{path}") is not None


def is_image(path: str) -> bool:
    """Return whether a path has the extension of an image that can be decoded, and is not litter."""
    return extension(path) in IMAGE_FIELDS and not _IN_LITTER.search(f"/{path}")


def starts_as_image(start: bytes) -> bool:
    """Return whether a file's first 12 bytes are those of a JPEG, PNG, WebP, HEIC or AVIF image."""
    return start.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n")) or start[8:12] in (b"WEBP", b"heic", b"avif")


def is_clutter(path: str) -> bool:
    """Return whether an unused file needs no mention: litter, or what comes with datasets, such as a README."""
    if _IN_LITTER.search(f"/{path}"):
        return True
    return not is_image(path) and _COMPANION.fullmatch(path.rpartition("/")[2]) is not None
