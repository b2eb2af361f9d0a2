"""The simulated machine gives CUDA's results, and catches the faults planted in kernels.cu."""

from pathlib import Path

import numpy as np
import pytest

from scanfold.codegen.simulator.building import build
from scanfold.codegen.simulator.running import SimulationError, execute

SOURCE = Path(__file__).with_name("kernels.cu").read_text()
NUMBERS = np.arange(512)


def run(kernel, fault=0, sanitize=None, seed=0, arch="sm_90"):
    program = build({"kernels.cu": SOURCE}, arch, sanitize=sanitize)
    return np.array(execute([program, kernel, str(fault)], seed).split(), int)


def line_of(text):
    return next(number for number, line in enumerate(SOURCE.splitlines(), 1) if text in line)


@pytest.mark.parametrize("sanitize", [None, "address", "thread"])
@pytest.mark.parametrize("seed", range(3))
def test_right_kernels_give_right_numbers_and_no_report(sanitize, seed):
    expected = {
        "reverse": NUMBERS.reshape(8, 64)[:, ::-1],
        "shuffle": NUMBERS.reshape(-1, 8).cumsum(1).ravel() + 1000 * (NUMBERS ^ 1) + 8_000_000,
        "neighbours": NUMBERS ^ 1,
        "rotate": np.roll(NUMBERS.reshape(2, 4, 64), -1, axis=1),
        "vectors": NUMBERS,
        "fetch": NUMBERS.reshape(8, 64)[:, ::-1],
    }
    for kernel, numbers in expected.items():
        np.testing.assert_array_equal(run(kernel, 0, sanitize, seed), numbers.ravel(), kernel)
    for by_fences in (0, 4):
        np.testing.assert_array_equal(run("chain", by_fences, sanitize, seed)[::64], NUMBERS[::64].cumsum())


def test_a_copy_that_is_not_waited_for_gives_poison():
    assert set(run("fetch", 1)) == {-1}


def test_a_missing_barrier_is_a_race_between_its_two_lines():
    for fault in (1, 2):
        with pytest.raises(SimulationError, match="data race") as caught:
            run("reverse", fault, "thread")
        assert all(f"kernels.cu:{line_of(text)} " in str(caught.value) for text in ("first store", "first load"))


def test_a_race_is_caught_even_where_the_numbers_come_out_right():
    np.testing.assert_array_equal(run("reverse", 2), run("reverse"))
    with pytest.raises(SimulationError, match="data race"):
        run("reverse", 2, "thread")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("kernel", "fault"), [("neighbours", 1), ("chain", 2), ("chain", 3), ("rotate", 3)])
def test_too_weak_an_ordering_is_a_race(kernel, fault, seed):
    with pytest.raises(SimulationError, match="data race"):
        run(kernel, fault, "thread", seed)


@pytest.mark.parametrize(("fault", "line"), [(3, "first store"), (4, "first load")])
def test_an_off_by_one_is_caught_at_its_line(fault, line):
    with pytest.raises(SimulationError, match=rf"(?s)in thread \(.*AddressSanitizer.*kernels.cu:{line_of(line)}\b"):
        run("reverse", fault, "address")


@pytest.mark.parametrize(
    ("kernel", "fault", "report"),
    [
        ("shuffle", 1, "divergent warp"),
        ("shuffle", 2, "divergent barrier|deadlock"),
        ("shuffle", 3, "divergent barrier|deadlock"),
        ("chain", 1, "deadlock: threads poll"),
        ("rotate", 1, "before a cluster barrier"),
        ("rotate", 2, "exits with no cluster barrier|has exited"),
        ("vectors", 1, "misaligned access of 16 bytes"),
        ("vectors", 2, "misaligned access of 16 bytes"),
        ("vectors", 3, "misaligned access of 8 bytes"),
        ("shuffle", "0,0", "grid is empty"),
        ("shuffle", "0,1,1025", "block is empty or too large"),
        ("reverse", "0,1,128", "launch bounds"),
        ("rotate", "0,6", "not whole clusters"),
        ("neighbours", "0,8,64,49153", "too much dynamic shared memory"),
        ("reverse", "0,8,64,49152", "bytes of shared memory are too many"),
    ],
)
def test_misuse_is_an_error_without_any_sanitizer(kernel, fault, report):
    with pytest.raises(SimulationError, match=report):
        run(kernel, fault)


def test_clusters_need_hopper():
    with pytest.raises(SimulationError, match="clusters need sm_90"):
        run("rotate", arch="sm_80")


def test_shared_memory_that_nothing_has_filled_yet_is_poison():
    assert (run("neighbours", 2) == -1).all()


def test_the_seed_fixes_the_order_of_blocks_and_threads():
    orders = [run("order", seed=seed)[1:] for seed in range(6)]
    np.testing.assert_array_equal(orders[0], run("order")[1:])
    assert len({tuple(order) for order in orders}) == 6
    assert len({order[0] // 64 for order in orders}) > 2
    assert all(len(set(order[:64] // 64)) <= 4 for order in orders)
