"""`report.html` and `report.csv`: whether Vitrail wrote them, and of which results."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from vitrail.jobs.output.summary import entries

PAGE, SHEET = NAMES = ("report.html", "report.csv")

_TITLE = re.compile(rb"<title>[^<]*: Vitrail report</title>")
_STAMP = re.compile(rb'<meta name="vitrail-results" content="(\w+)">')
_FIRST_COLUMNS = b"kind,model,settings,family,dataset,metric,"
_NOTICE = "This report is superseded: the job's results have changed since. `vitrail report` makes a new one."


def is_ours(name: str, data: bytes) -> bool:
    """Return whether a file of this name and content is part of a report."""
    return bool(_TITLE.search(data)) if name == PAGE else data.startswith(_FIRST_COLUMNS)


def stamp_for(summary: Mapping[str, Any]) -> str:
    """Return a digest of a job's results, which stays the same when the job is only run again or moved."""
    results = [
        [entry.get("folder", "").split("/")[-2:], entry.get("selected"), entry.get("metrics")]
        for entry in entries(summary)
    ]
    return hashlib.sha256(json.dumps(results, sort_keys=True).encode()).hexdigest()[:16]


def stamp_in(page: bytes) -> str | None:
    """Return the digest of the results that a page shows. The pages of earlier releases have none."""
    match = _STAMP.search(page)
    return match[1].decode() if match else None


def superseded(name: str, data: bytes) -> bytes:
    """Return the page with a notice at its top. The sheet has no place for one, so the notice replaces it."""
    if name == SHEET:
        return f"superseded\n{_NOTICE}\n".encode()
    banner = f'<p style="max-width: none; padding: 12px; background: #b3261e; color: white">{_NOTICE}</p>'
    return data.replace(b"<body>", f"<body>\n{banner}".encode(), 1)
