"""`vitrail report`."""

from typing import Annotated

import typer


def report(
    outputs: Annotated[list[str], typer.Argument(metavar="OUTPUT...", help="The outputs of jobs: folders or URLs.")],
) -> None:
    """Write tables and plots as one HTML page, with a CSV file beside it, under the first OUTPUT."""
    from vitrail.cluster import storage
    from vitrail.jobs.report.page import write_report
    from vitrail.jobs.tracking.sync import attach_report

    locations = [storage.resolve(output) for output in outputs]
    print(*write_report(locations), sep="\n", flush=True)
    attach_report(locations[0])
