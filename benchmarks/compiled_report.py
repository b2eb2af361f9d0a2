"""What NVIDIA's compiler makes of the kernels of the GPU benchmark. It needs no GPU, and times nothing.

python -m benchmarks.compiled_report [--arch sm_90] [WORD ...]
"""

import argparse
import re
from collections import ChainMap
from dataclasses import dataclass

from benchmarks import ptx
from benchmarks.gpu.cases import Case, cases
from scanfold.backward import backward_call
from scanfold.compiled import Compiled
from scanfold.dsl import dtypes
from scanfold.dsl.ir import is_map
from scanfold.runtime import cuda
from scanfold.schedules.cuda_staging import with_group_sums
from scanfold.schedules.cuda_tilings import Tiling
from scanfold.schedules.cuda_work import work_of
from scanfold.schedules.launches import volume
from scanfold.schedules.steps import Step

_FLOAT_ATOMIC = re.compile(r"\b(?:atom|red)\.\S*\.(?:f16|bf16|f32|f64)")


@dataclass(frozen=True)
class Report:
    """`spill_bytes` and `float_atomics` are of all kernels. The rest is of the one that does the most, counted in its
    PTX on the path that whole, aligned tiles take.

    load_bits, store_bits:  of its widest access; 0 if it has no vector access of that kind.
    reads, writes:          the bytes that it moves as vectors, over those of its inputs, or results, along the sweep.
    exps:                   for each element, or for each state where there are inner axes.
    """

    schedule: str
    kernels: int
    registers: int
    spill_bytes: int
    float_atomics: int
    load_bits: int
    store_bits: int
    reads: float
    writes: float
    exps: float


def report(compiled: Compiled) -> Report:
    solution, executable = compiled.solution, cuda.load(compiled.solution)
    sizes, code = solution.all_sizes(compiled.problem.sizes), executable.binary.ptx
    main = max(solution.steps, key=lambda step: sum(volume(node.axes, sizes) for node in step.launch.nodes))
    at = solution.steps.index(main)
    path = ptx.MainPath.of(ptx.entry(code, executable.lowered.kernels[at].name))
    read, written, elements = _share_of_a_thread(main)
    return Report(
        repr(solution.schedule),
        len(solution.steps),
        executable.resources[at].registers,
        sum(used.spill_bytes for used in executable.resources),
        len(_FLOAT_ATOMIC.findall(code)),
        8 * max(ptx.vector_bytes(path.text, "ld"), default=0),
        8 * max(ptx.vector_bytes(path.text, "st"), default=0),
        path.count(lambda block: sum(ptx.vector_bytes(block, "ld"))) / read,
        path.count(lambda block: sum(ptx.vector_bytes(block, "st"))) / written if written else 0,
        path.count(lambda block: block.count("ex2.approx")) / elements,
    )


def _share_of_a_thread(step: Step) -> tuple[int, int, int]:
    """The bytes of its inputs and of its results in one tile, and the elements whose exps it takes in one round."""
    launch, tiling = step.launch, step.schedule
    assert isinstance(tiling, Tiling)
    trips = work_of(with_group_sums(launch), tiling)
    read, written = (
        sum(own.count(array.axes) * dtypes.itemsize(array.dtype) for array, own in ChainMap(*side).items())
        for side in ([trip.reads for trip in trips], [trip.writes for trip in trips])
    )
    spaces = [node.axes for node in launch.nodes if is_map(node, "exp", "exp2")]
    spaces += [fold.elements[fold.merge.leader.field].axes for fold in launch.folds if fold.merge.leader]
    return read, written, max(map(tiling.layout.count, spaces), default=1)


def compiled_case(case: Case, arch: str) -> Compiled:
    spec = case.kernel.spec
    values = spec.gather(case.likes, case.options)
    return Compiled(*(backward_call(spec, values) if case.backward else (spec, values)), arch, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only the rows whose names have all these words")
    parser.add_argument("--arch", default="sm_90")
    options = parser.parse_args()
    heads = "work", "kernels", "registers", "spilled bytes", "float atomics", "load bits", "store bits"
    heads += "reads", "writes", "exps"
    print(f"| {' | '.join(heads)} | schedule |\n{'|---' * (len(heads) + 1)}|")
    for case in cases(" ".join(options.words)):
        found = report(compiled_case(case, options.arch))
        counts = found.kernels, found.registers, found.spill_bytes, found.float_atomics, found.load_bits
        cells = case.name, *counts, found.store_bits, *(f"{n:.2f}" for n in (found.reads, found.writes, found.exps))
        print(f"| {' | '.join(map(str, cells))} | `{found.schedule}` |", flush=True)


if __name__ == "__main__":
    main()
