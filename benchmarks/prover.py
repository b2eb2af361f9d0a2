"""Times the prover on operators of known verdict, with no cache: python benchmarks/prover.py [--all]."""

import argparse
import statistics
import sys
from importlib import import_module
from pathlib import Path
from time import perf_counter, process_time

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
TABLES = {"corpus": "support.corpus", "further operators": "support.more_operators"}
NAMED = ("softmax", "affine", "top_4", "max_plus_3")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="print every operator's time")
    verbose, wrong = parser.parse_args().all, 0
    start = perf_counter()
    from scanfold.dsl.prover import prove

    print(f"importing the prover, once in a process that has something to prove: {perf_counter() - start:.2f} s")
    for title, name in TABLES.items():
        table, seconds, busy = import_module(name), {}, process_time()
        for expected, operators in (("proved", table.ASSOCIATIVE), ("refuted", table.BROKEN)):
            for key, operator in operators.items():
                start = perf_counter()
                status = prove(operator.declaration.claim()).status
                seconds[key] = perf_counter() - start
                wrong += status != expected
                if verbose or key in NAMED or status != expected:
                    print(f"  {key:40}{seconds[key]:7.3f} s  {status}{'' if status == expected else '  WRONG'}")
        slowest = max(seconds, key=seconds.__getitem__)
        print(
            f"{title}: {len(seconds)} operators, median {statistics.median(seconds.values()):.3f} s, slowest "
            f"{seconds[slowest]:.2f} s ({slowest}), in all {sum(seconds.values()):.1f} s "
            f"({process_time() - busy:.1f} s of CPU time)"
        )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
