"""What NVIDIA's compiler makes of the default schedules."""

import pytest
from support.backends import slow
from support.cuda import resources

import scanfold as sf
from benchmarks.compiled_report import compiled_case, report
from benchmarks.gpu.cases import cases

QUICK = (
    "softmax r=512 n=262144 bfloat16",
    "softmax r=131072 n=1024 float32",
    "logsumexp r=2048 n=65536 float32",
    "linear_recurrence b=1 t=134217728 float32",
    "linear_recurrence b=1 t=8388608 d=16 bfloat16",
    "selective_scan b=8 d=2048 t=4096 s=16 bfloat16",
    "selective_scan backward b=8 d=2048 t=4096 s=16 float32",
)


@pytest.mark.parametrize("case", [c if c.name in QUICK else slow(c) for c in cases()], ids=lambda case: case.name)
def test_benchmark_kernels_are_lean(case):
    found = report(compiled_case(case, "sm_90"))
    assert (found.spill_bytes, found.float_atomics) == (0, 0)
    assert found.load_bits == 128
    assert found.writes == (case.operation not in ("logsumexp", "cross_entropy", "attention") or case.backward)
    if (case.operation, case.backward) == ("selective_scan", True):
        assert found.exps == 2  # One on the way to the checkpoints, and one in the replay.
        return
    assert found.reads == 1
    if case.operation in ("softmax", "selective_scan") and not case.backward:
        assert found.exps == 1


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_120", slow("sm_75")])
def test_no_architecture_spills(arch):
    x = sf.like((4096, 1024), "float32")
    for compiled in (sf.ops.softmax.compile(x, target=arch), sf.ops.linear_recurrence.compile(x, x, target=arch)):
        assert [used.spill_bytes for used in resources(compiled)] == [0]


def test_a_parked_tile_moves_single_elements_without_spills():
    compiled = sf.ops.cumsum.compile(sf.like((1, 1 << 26), "bfloat16"), target="sm_90")
    assert not any(used.spill_bytes for used in resources(compiled))
