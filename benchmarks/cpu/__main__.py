"""The CPU benchmark: `python -m benchmarks.cpu`. It prints a Markdown table, and takes five to fifteen minutes."""

import argparse
import os
import re
import secrets
import tempfile
from pathlib import Path

from benchmarks.cpu import measuring, reporting
from benchmarks.cpu.rows import rows
from benchmarks.timing import hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose work and type match")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10_000), help="draws the last few shapes")
    parser.add_argument("--seconds", type=float, default=2.0, help="spent timing each row")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="also compare with a tuned schedule")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    print(f"{hardware()}; seed {options.seed}\n\n{reporting.HEADER}")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SCANFOLD_CACHE_DIR"] = folder  # No stored tuning record may stand in for the default schedule.
        for row in rows(options.seed):
            if re.search(options.only, f"{row.label} {row.dtype}"):
                results.append(measuring.measure(row, options.seconds, options.tune))
                print(reporting.line(results[-1]), flush=True)
    print(f"\n{reporting.summary(results)}")
    if options.chart:
        reporting.chart(results, hardware(), options.chart)


main()
