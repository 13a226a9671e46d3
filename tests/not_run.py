"""A pytest plug-in that sums up the tests which did not run: one line for each missing part."""

import os
from collections import Counter

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where `.ci/run` has installed everything but a GPU, any other skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("VITRAIL_TEST_EVERYTHING") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only gpu tests may skip here: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    """A skip's reason names what is missing and how to get it, in the same words wherever that part is needed."""
    skipped, deselected = (terminalreporter.stats.get(outcome, []) for outcome in ("skipped", "deselected"))
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if long_tests := sum(1 for item in deselected if item.get_closest_marker("chaos")):
        reasons["takes long: run `make chaos`"] = long_tests
    if reasons:
        terminalreporter.section("tests that did not run")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4}  {reason}")
