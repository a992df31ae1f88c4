"""Writes the rows of a run as a table into a Markdown page, with its commit and its machine."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

_Rows = Sequence[dict[str, Any]]
_Cells = list[list[str]]


def _speed_up(row: dict[str, Any]) -> float:
    return float(row["pytorch_seconds"] / row["faltung_seconds"])


def _pivot(rows: _Rows, down: Sequence[str], across: str, cell: Callable[[_Rows], str]) -> _Cells:
    lines: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        lines.setdefault(" ".join(row[key] for key in down), []).append(row)
    columns = list(dict.fromkeys(row[across] for row in rows))
    table = [["", *columns]]
    for label, members in lines.items():
        groups = [[row for row in members if row[across] == column] for column in columns]
        table.append([label, *(cell(group) if group else "" for group in groups)])
    return table


def _layers(rows: _Rows) -> _Cells:
    def cell(members: _Rows) -> str:
        speed_ups = list(map(_speed_up, members))
        return f"{geometric_mean(speed_ups):.2f} ({min(speed_ups):.2f})"

    def families_in(setting: str | None) -> set[str]:
        return {row["family"] for row in rows if setting in (None, row["setting"])}

    # A mean over fewer families would not compare with its neighbours.
    whole = [row for row in rows if families_in(row["setting"]) == families_in(None)]
    totals = [{**row, "family": "All"} for row in whole]
    return _pivot([*rows, *totals], ["family"], "setting", cell)


def _calls(rows: _Rows) -> _Cells:
    def cell(members: _Rows) -> str:
        return (
            f"{members[0]['pytorch_seconds'] * 1e6:.1f} / {members[0]['faltung_seconds'] * 1e6:.1f}"
        )

    return _pivot(rows, ["name", "setting"], "stage", cell)


def _models(rows: _Rows) -> _Cells:
    def ratio(pair: Sequence[float]) -> str:
        return f"{pair[0] / pair[1]:.2f}" if pair else ""

    table = [["Model", "PyTorch, ms", "Faltung, ms", "Speed-up", "By wall time", "Our peak memory"]]
    for row in sorted(rows, key=lambda one: [each["name"] for each in rows].index(one["name"])):
        times = [f"{row[side] * 1e3:.1f}" for side in ("pytorch_seconds", "faltung_seconds")]
        label = f"{row['name']}, {row['setting']}, {row['part']}"
        peaks = row["peak_bytes"][::-1]
        table.append(
            [label, *times, f"{_speed_up(row):.2f}", ratio(row["wall_seconds"]), ratio(peaks)]
        )
    return table


def _best_layouts(rows: _Rows) -> _Cells:
    def cell(members: _Rows) -> str:
        peer, own = (
            min(row[side] for row in members) for side in ("pytorch_seconds", "faltung_seconds")
        )
        return f"{peer * 1e3:.1f} to {own * 1e3:.1f} ms, {peer / own:.2f}x"

    return _pivot(rows, ["name", "stage"], "part", cell)


def cells_of_blocks(row: dict[str, Any]) -> list[str]:
    def over_ours(key: str) -> float:
        *peers, own = row[key]
        return float(min(peers) / own)

    return [
        f"{row['name'].replace(':', ', batch ')}, {row['setting']}",
        *(f"{seconds * 1e3:.3g}" for seconds in row["seconds"]),
        *(
            f"{over_ours(key):.2f}"
            for key in ("seconds", "wall_seconds", "graph_seconds")
            if row.get(key)
        ),
        *(f"{1 / over_ours(key):.2f}" for key in ("peak_bytes", "compile_seconds")),
    ]


def _blocks(rows: _Rows) -> _Cells:
    times = ["Eager, ms", "Inductor, ms", "Faltung, ms", "Speed-up", "By wall time"]
    times += ["As CUDA graphs"] * bool(rows[0].get("graph_seconds"))
    return [["Model", *times, "Our peak memory", "Our compile time"], *map(cells_of_blocks, rows)]


def _starts(rows: _Rows) -> _Cells:
    def cell(members: _Rows) -> str:
        times = (members[0][side] for side in ("pytorch_seconds", "faltung_seconds"))
        return " / ".join("-" if math.isnan(one) else f"{one:.3g}" for one in times)

    return _pivot(rows, ["part"], "name", cell)


def _rivals(rows: _Rows) -> _Cells:
    ways = list(rows[0]["seconds"])
    table = [["Milliseconds", *ways]]
    for row in rows:
        seconds = row["seconds"]
        best = min(seconds[peer] for peer in row["peers"])
        cells = (
            f"{seconds[way] * 1e3:.{int(seconds[way] < 0.1)}f}"
            + f" ({best / seconds[way]:.2f}x)" * way.startswith("Faltung")
            for way in ways
        )
        table.append([row["name"], *cells])
    return table


_TABLES = {
    "blocks": _blocks,
    "training": _blocks,
    "layers": _layers,
    "calls": _calls,
    "models": _models,
    "serving": _rivals,
    "signals": _rivals,
}


def write(run: dict[str, Any], page: Path, name: str, is_brief: bool) -> None:
    """Replaces what stands between `<!-- table NAME -->` and `<!-- end -->`."""
    if run["mode"] not in _TABLES:
        raise ValueError(f"the run is of {run['mode']}, expected one of {', '.join(_TABLES)}")
    make = _best_layouts if is_brief and run["mode"] == "models" else _TABLES[run["mode"]]
    if run["rows"] and run["rows"][0].get("stage") in ("start", "sizes"):
        make = _starts
    head, *body = make(run["rows"])
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *body]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    start = f"<!-- table {name} -->\n"
    section = f"{start}{table}\n{run['machine']}, commit {run['commit']}.\n<!-- end -->"
    pattern = f"(?s){re.escape(start)}.*?<!-- end -->"
    text, count = re.subn(pattern, lambda _: section, page.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{page} has {count} places for the table {name!r}, expected one")
    page.write_text(text, encoding="utf-8")
