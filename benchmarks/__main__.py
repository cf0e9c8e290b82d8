"""Runs suites in this interpreter, and prints their figures."""

import argparse
import dataclasses
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import jax
import torch

from benchmarks import memory, report
from benchmarks.measure import measure


def _run(suite: str) -> list[dict[str, Any]]:
    if suite == "memory":
        return [
            {"name": name, "ours_mb": ours, "stock_mb": stock}
            for name, ours, stock in memory.peaks()
        ]
    rows = []
    versions = {"jax": jax.__version__, "torch": torch.__version__.partition("+")[0]}
    for number, case in enumerate(importlib.import_module(f"benchmarks.{suite}").cases(), 1):
        end = "\x1b[K\r" if sys.stderr.isatty() else "\n"
        print(f"[{suite} {number}] {case.name}", end=end, file=sys.stderr, flush=True)
        rows.append({**dataclasses.asdict(measure(case)), **versions})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", help="names of modules in benchmarks/")
    parser.add_argument("--append", type=Path, help="add the figures to this JSON Lines file")
    options = parser.parse_args()
    rows = [row for suite in options.suites for row in _run(suite)]
    if options.append is None:
        print(report.tables(rows) or "Nothing can be measured on this machine.")
        return
    with options.append.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


main()
