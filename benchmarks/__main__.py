"""Run the speed benchmarks one after another, then write results/speed.md and results/speed.png."""

import argparse
import json
import subprocess
import sys
import textwrap

from benchmarks.compare import RESULTS, Row, table

SUITE = ("loaders", "whole_run", "step", "augment")


def plot(rows, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.45 * len(rows) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    colours = ["#c9583b" if row.met is False else "#3b75af" for row in rows]
    axes.barh(places, [row.ratio for row in rows], color=colours)
    for place, row in zip(places, rows, strict=True):
        axes.text(max(row.ratio, row.target or 0) + 0.08, place, f"{row.ratio:.2f}", va="center")
    targets = [(row.target, place) for place, row in zip(places, rows, strict=True) if row.target]
    axes.scatter(*zip(*targets, strict=True), marker="|", s=400, color="black", label="target", zorder=3)
    names = (f"{textwrap.shorten(row.work, 75)}\nagainst {row.peer}".replace("`", "") for row in rows)
    axes.set_yticks(places, list(names), fontsize=8)
    axes.set_xlabel("Times as fast (red: short of its target)")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False, markerscale=0.6)
    figure.savefig(file, dpi=100)


def main():
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round of each")
    parser.add_argument("--draw", action="store_true", help="measure nothing: use the stored results")
    arguments, rows = parser.parse_args(), []
    for name in SUITE:
        if not arguments.draw:
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *["--quick"] * arguments.quick], check=True)
        rows += [Row(**row) for row in json.loads((RESULTS / f"{name}.json").read_text())["rows"]]
    (RESULTS / "speed.md").write_text(table(rows) + "\n")
    plot([row for row in rows if row.higher_is_better], RESULTS / "speed.png")
    print(f"\n{table(rows)}\n\nThe table and its plot are in {RESULTS}.")


main()
