"""Prints Vitrail's log on standard error, without secrets."""

import logging
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager


class Printer(logging.Handler):
    """Prints each record as a line. On a terminal, long news is wrapped at spaces, so that no number is cut."""

    def emit(self, record: logging.LogRecord) -> None:
        from vitrail.cluster.storage import redact

        text = redact(record.getMessage())
        if record.levelno >= logging.WARNING:
            text = f"warning: {text}"
        elif sys.stderr.isatty() and "\n" not in text:
            width = shutil.get_terminal_size().columns
            text = textwrap.fill(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        # Looked up each time, because a progress bar stands in for it so that lines appear above the bar.
        print(text, file=sys.stderr, flush=True)


@contextmanager
def printed_by_default() -> Iterator[None]:
    """Print the log within the block, unless the program has set up logging of its own."""
    logger = logging.getLogger("vitrail")
    if logger.hasHandlers():
        yield
        return
    printer, level = Printer(), logger.level
    logger.addHandler(printer)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Keep warnings out of the printed log within the block, for a command that would only repeat another's."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    printers = [handler for handler in logging.getLogger("vitrail").handlers if isinstance(handler, Printer)]
    for printer in printers:
        printer.addFilter(is_news)
    try:
        yield
    finally:
        for printer in printers:
            printer.removeFilter(is_news)
