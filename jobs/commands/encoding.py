"""Lets the command read and print any name, whatever the locale."""

import io
import os
import sys


def use_utf8() -> None:
    """Start the command again in Python's UTF-8 mode if the locale is ASCII, and let no output fail on a letter.

    Python fixes the encoding of file names as it starts. In ASCII it could not open `données/`, and would give that
    folder's class another name than it has in any other locale. The processes that we start inherit the mode.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper) and (sys.stdout.encoding != "utf-8" or sys.stdout.errors == "strict"):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error has it
