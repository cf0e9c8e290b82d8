"""Figures as tables and as a chart. As a program: `report FIGURES [DOCS_DIRECTORY]`."""

import html
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_FIGURES = re.compile(r"(?s)(<!-- figures -->\n).*(<!-- end of figures -->)")


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _ratio(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x"


def _misses(row: Row) -> bool:
    return row["target"] is not None and row["ratio"] < row["target"]


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _speed_row(row: Row) -> list[str]:
    target = "" if row["target"] is None else f"{row['target']:g}x{', missed' * _misses(row)}"
    peer = f"{_time(row['peer'])}, {row['peer_name']}"
    ratio = f"**{_ratio(row['ratio'])}**"
    return [row["name"], _time(row["ours"]), _time(row["floor"]), peer, ratio, target, row["jax"]]


def tables(rows: Sequence[Row]) -> str:
    speed = [_speed_row(row) for row in rows if "ratio" in row]
    peaks = [
        [row["name"], f"{row['ours_mb']:.0f} MB", f"{row['stock_mb']:.0f} MB"]
        for row in rows
        if "ours_mb" in row
    ]
    both = (
        _markdown(("Work", "Ours", "Floor", "Peer", "Ratio", "Target", "jax"), speed),
        _markdown(("Peak memory, beyond the input", "Ours", "Stock"), peaks),
    )
    return "\n".join(filter(None, both))


def chart(rows: Sequence[Row]) -> str:
    """Returns an SVG with a bar for each ratio that has a target, on a logarithmic scale."""
    rows = [row for row in rows if row.get("target") and ", beside" not in row["name"]]
    left, top, pitch, decade, most = 300, 58, 20, 200, 100
    height = top + pitch * len(rows) + 30

    def x(ratio: float) -> float:
        return round(left + decade * math.log10(min(max(ratio, 0.4), most) / 0.4), 1)

    def text(at_x: float, at_y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}">{html.escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 {height}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="850" height="{height}" fill="white"/>',
        text(
            16, 22, "How many times faster than its peer. Blue meets its target; orange does not."
        ),
        text(16, 40, "A black tick marks the floor: the bare calls, or a plain copy."),
    ]
    for ratio in (1, 3, 10, 30, most):
        parts.append(f'<path d="M{x(ratio)} {top - 6}V{height - 26}" stroke="#ccc"/>')
        parts.append(text(x(ratio), height - 10, f"{ratio}x", "middle"))
    for i, row in enumerate(rows):
        y = top + pitch * i
        start, end = sorted((x(1), x(row["ratio"])))
        color = "#e08a2e" if _misses(row) else "#3274b5"
        parts.append(text(left - 8, y + 11, row["name"], "end"))
        parts.append(f'<path d="M{start} {y}H{end}v14H{start}z" fill="{color}"/>')
        if row["floor"]:
            floor = x(row["peer"] / row["floor"])
            parts.append(f'<path d="M{floor} {y - 1}v16" stroke="black" stroke-width="2"/>')
        parts.append(text(840, y + 11, _ratio(row["ratio"]), "end"))
    return "\n".join([*parts, "</svg>\n"])


def _hardware() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = models[0] if models else os.uname().machine
    return f"Measured on {len(os.sched_getaffinity(0))} cores of an {machine}, under Linux.\n"


def main(figures: Path, docs: Path | None = None) -> None:
    rows = [json.loads(line) for line in figures.read_text().splitlines()]
    print(tables(rows))
    if docs is not None:
        page = docs / "performance.md"
        section = f"{_hardware()}\n{tables(rows)}"
        page.write_text(_FIGURES.sub(lambda m: m[1] + section + m[2], page.read_text()))
        (docs / "performance.svg").write_text(chart(rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
