"""What every benchmark shares: contenders take turns, medians are compared, and the result is a table."""

import json
import platform
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from vitrail.cluster.cores import usable_cores

RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Row:
    """One comparison. `target` bounds ours / theirs: from below if higher is better, else from above."""

    work: str
    peer: str
    ours: float
    theirs: float
    unit: str
    target: float | None
    higher_is_better: bool = True

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.ratio >= self.target if self.higher_is_better else self.ratio <= self.target


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender's median figure. They take turns, so that a drift in the machine's speed falls on all alike."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1, rounds + 1):
        for name, measure in contenders.items():
            figures[name].append(measure())
            print(f"round {turn}/{rounds}  {name}: {_figure(figures[name][-1])}", file=sys.stderr, flush=True)
    return {name: statistics.median(values) for name, values in figures.items()}


def table(rows: Sequence[Row]) -> str:
    lines = ["| Work | Compared with | Ours | Theirs | Unit | Ratio | Target |", "|---|---|--:|--:|---|--:|---|"]
    for row in rows:
        bound = "at least" if row.higher_is_better else "at most"
        target = "" if row.target is None else f"{bound} {row.target:g}: {'met' if row.met else 'MISSED'}"
        cells = row.work, row.peer, _figure(row.ours), _figure(row.theirs), row.unit, f"{row.ratio:.2f}", target
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def publish(name: str, rows: Sequence[Row]) -> None:
    """Print the rows as Markdown, and keep them in results/<name>.json."""
    print(table(rows), flush=True)
    content = {
        "format": 1,
        "arguments": sys.argv[1:],
        "machine": {"platform": platform.platform(), "cores": usable_cores()},
        "rows": [asdict(row) for row in rows],
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
