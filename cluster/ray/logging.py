"""Keep what Ray has to say in a file, and off the terminal."""

import io
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from vitrail.cluster import storage
from vitrail.cluster.patching import replaced


class _Lossy(io.FileIO):
    """A log file that drops what it cannot write. A full disk is for the job to report, not for each line of Ray's."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):  # whole lines come here, and a worker's traceback may quote a URL
            super().write(storage.redact(bytes(data).decode(errors="replace")).encode())
        return len(data)


@contextmanager
def diverted(log_file: Path) -> Iterator[TextIO]:
    """Append the driver's Ray logs, and all that Ray relays from workers and nodes, to `log_file`."""
    from ray._private import log as ray_log
    from ray._private import worker

    log_file.parent.mkdir(parents=True, exist_ok=True)
    with io.TextIOWrapper(_Lossy(log_file, "a"), encoding="utf-8", errors="replace", line_buffering=True) as file:
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

        def relay(data: Mapping[str, Any], ignore_prefix: bool) -> None:
            source = f"({data.get('ip') or 'ray'} {data.get('pid')})"
            lines = data["lines"]
            if data.get("pid") == "autoscaler":  # its events, without the table that it prints every five seconds
                lines = [line for line in lines if ":event_summary:" in line]
            if not file.closed:
                file.writelines(f"{source} {line}\n" for line in lines)

        # Train and Data rebuild their handlers on import and at each run, always of this class: so patch the class.
        with (
            replaced(ray_log.PlainRayHandler, emit=lambda _, record: handler.handle(record)),
            replaced(worker, print_to_stdstream=relay),  # no setting sends what workers print to a file
            replaced(logging.getLogger("ray"), handlers=[handler]),
        ):
            yield file
