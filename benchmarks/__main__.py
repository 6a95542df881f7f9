"""Run Forebay and its peers in turn, and print medians and the targets' ratios as Markdown.

    python -m benchmarks                                   every suite, three rounds
    python -m benchmarks photos --scale 0.1 --rounds 1     a quick look
    python -m benchmarks photos --only s3,local/dali       one scenario, and one row of another
    python -m benchmarks photos --only s3/webdataset --try workers=2,4,8     tune a peer

Missing workloads are written, and missing peers installed, before anything is measured. A round
runs every row once, and every other round runs them backwards, so that a machine whose speed
drifts favours nobody. Progress goes to standard error. The exit status is 1 if a run failed; a
missed target is a result, not a failure.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import functools
import itertools
import sys
import time
from pathlib import Path

from benchmarks import peers, report, suites, workloads
from benchmarks.model import PROJECT, Results, Row
from benchmarks.runner import RunError, run


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(suites.names())}")
    add("--rounds", type=int, default=3, help="runs of each row (default: 3)")
    add("--scale", type=float, default=1.0, help="multiplies the number of files (default: 1)")
    add("--only", metavar="NAME,...", help="scenarios (s3), contenders (dali) or rows (s3/litdata)")
    add("--data", type=Path, default=PROJECT / ".benchmark-data", help="where workloads are kept")
    add(
        "--try",
        dest="trials",
        action="append",
        default=[],
        metavar="SETTING=A,B",
        help="run the rows that have this setting once with each value",
    )
    options = parser.parse_args()
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be above zero")
    if unknown := set(options.suites) - set(suites.names()):
        parser.error(f"no suite {', '.join(unknown)}: choose from {', '.join(suites.names())}")

    options.rows = {name: suites.load(name).rows for name in options.suites or suites.names()}
    if options.only:
        wanted = set(options.only.split(","))
        every = list(itertools.chain(*options.rows.values()))
        if unknown := wanted.difference(*(row.aliases for row in every)):
            known = ", ".join(row.name for row in every)
            parser.error(f"no row or scenario {', '.join(unknown)}: the rows are {known}")
        for name, rows in options.rows.items():
            options.rows[name] = [row for row in rows if wanted & row.aliases]
    return options


def vary(rows: list[Row], trial: str) -> list[Row]:
    """Replace each row that has the setting in `workers=2,4` with one row for each value."""
    setting, _, values = trial.partition("=")
    varied = []
    for row in rows:
        if setting not in row.settings:
            varied.append(row)
            continue
        for value in values.split(","):
            settings = {**row.settings, setting: ast.literal_eval(value)}
            name = f"{row.name} {setting}={value}"
            varied.append(dataclasses.replace(row, name=name, settings=settings))
    return varied


def run_rounds(rows: list[Row], options: argparse.Namespace) -> Results:
    runs = {}
    for row in rows:
        scale = options.scale * row.scale
        folder = workloads.ensure(options.data.resolve(), row.data, scale)
        runs[row.name] = functools.partial(run, row, peers.python(row.peer), folder, scale)
    results: Results = {row.name: [] for row in rows}
    for number in range(options.rounds):
        for row in rows[::-1] if number % 2 else rows:
            print(f"round {number + 1}: {row.name}", end="", file=sys.stderr, flush=True)
            began = time.monotonic()
            try:
                results[row.name].append(runs[row.name]())
                print(f", {time.monotonic() - began:.0f} s", file=sys.stderr)
            except RunError as error:
                print(f" failed: {error}", file=sys.stderr)
    return results


def main() -> int:
    options = parse_options()
    failed = False
    for name, rows in options.rows.items():
        for trial in options.trials:
            rows = vary(rows, trial)
        if rows:
            results = run_rounds(rows, options)
            failed |= any(len(runs) < options.rounds for runs in results.values())
            print(report.suite(name, suites.load(name), results, options.rounds), flush=True)
    used = {row.peer for rows in options.rows.values() for row in rows if row.peer}
    print(report.conditions(sorted(used), options.rounds, options.scale))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
