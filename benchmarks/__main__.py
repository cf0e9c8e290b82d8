"""Runs the benchmarks and prints their figures."""

import argparse
import importlib
import sys

from benchmarks import memory
from benchmarks.measure import measure

SUITES = ("sharing", "copies", "donation", "shards", "loading", "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}, memory")
    for suite in parser.parse_args().suites or (*SUITES, "memory"):
        if suite == "memory":
            for name, ours, stock in memory.peaks():
                print(f"{name}: {ours:.0f} MB at the peak, stock {stock:.0f} MB")
            continue
        for case in importlib.import_module(f"benchmarks.{suite}").cases():
            r = measure(case)
            floor = f", floor {r.floor * 1e6:.2f}" if r.floor else ""
            print(
                f"{r.name}: {r.ours * 1e6:.2f} µs, {r.ratio:.2f}x {r.peer_name}{floor}",
                file=sys.stderr,
            )


main()
