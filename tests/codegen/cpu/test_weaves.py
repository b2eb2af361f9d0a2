"""A few channels that a block holds whole, with any of the three axes across the lanes."""

import numpy as np
import pytest
from support.backends import CPUS, assert_close, normal, slow
from support.layouts import backwards, sliced

import scanfold as sf
from scanfold.ops.cumulative import add, affine
from scanfold.schedules.cpu_tiling import Tiling

LANES = pytest.mark.parametrize("lanes", ["b", "n", "c"])


@sf.kernel("b n c, b n c, b n, c, b c -> b n c, b n c, b c, b n", constants="reverse")
def mixed(x, reset, gain, weight, start, reverse):
    """Flags, operands and results that lack an axis, positions, and two passes."""
    h = affine.scan((gain, x * weight), over="n", initial=(1, start), reverse=reverse, reset=reset)[1]
    total = add.reduce(h, over="n")
    return h + sf.index("c"), x - total, total, add.scan(gain, over="n")


@sf.kernel("b n c -> b n c")
def running(x):
    return add.scan(x, over="n")


def arguments(batch, length, channels, dtype=np.float32):
    x, reset = normal(batch, length, channels, dtype=dtype), normal(batch, length, channels, seed=1) > 1.5
    gain = np.tanh(normal(batch, length, dtype=dtype, seed=2))
    return x, reset, gain, normal(channels, dtype=dtype), normal(batch, channels, dtype=dtype)


def holding(kernel, *data, lanes, tile=64, target=None, constants=None, **knobs):
    schedule = sf.CpuSchedule(lanes, "b", 32, tile, channels="c", **knobs)
    compiled = kernel.compile(*data, **constants or {}, schedule=schedule, target=target)
    step = compiled.solution.steps[0]
    assert dict(step.launch.inner) == {"c": data[0].shape[-1]}
    assert bool(Tiling(step.launch, step.schedule, compiled.target).woven) == (lanes != "c")
    return compiled


CASES = [(3, False, np.float32, {"resident": True}), slow(2, True, np.float64, {"unroll": 2})]
CASES += [slow(7, True, np.float16, {"unroll": 4}), slow(5, False, np.float32, {"split": 64})]


@pytest.mark.parametrize(("channels", "reverse", "dtype", "knobs"), CASES)
@pytest.mark.parametrize("target", CPUS, ids=str)
@LANES
def test_ragged_rows_and_lengths(lanes, target, channels, reverse, dtype, knobs):
    options = {"lanes": lanes, "target": target, "constants": {"reverse": reverse}, **knobs}
    compiled = holding(mixed, *arguments(40, 64, channels, dtype), **options)
    for batch, length in ((40, 64), (33, 2), (61, 9), (7, 37), *([] if knobs.get("resident") else [(43, 203)])):
        data = arguments(batch, length, channels, dtype)
        assert_close(
            compiled(*data, reverse=reverse), mixed.reference(*data, reverse=reverse), note=f"{batch}, {length}"
        )


@LANES
def test_arrays_with_gaps_get_the_same_bits_and_keep_their_gaps(lanes):
    x = normal(45, 50, 3)
    compiled, out = holding(running, x, lanes=lanes), sliced(np.zeros_like(x))
    np.testing.assert_array_equal(compiled(sliced(x), out=out), compiled(x))
    assert np.isnan(out.base).sum() == 3 * 45 * 50
    np.testing.assert_array_equal(compiled(backwards(x)[..., ::-1]), compiled(x)[..., ::-1])


@pytest.mark.parametrize(("lanes", "streaming"), [("b", False), ("c", False), ("n", False), ("n", True)])
def test_nothing_is_written_around_a_batch(lanes, streaming):
    x = np.round(normal(45, 52, 3) * 9)
    memory = np.full((45, 60, 3), 7, np.float32)
    holding(running, x, lanes=lanes, streaming=streaming)(x, out=memory[:, 4:56])
    np.testing.assert_array_equal(memory[:, 4:56], x.cumsum(1))
    assert (np.delete(memory, range(4, 56), axis=1) == 7).all()


@LANES
def test_a_channel_whose_partial_sums_overflow_is_redone(lanes):
    x = np.ones((40, 32, 3), np.float32)
    x[37, :5, 1] = -3e38, 0, 3e38, 3e38, -3e38
    assert_close(holding(running, x, lanes=lanes)(x), x.astype(np.float64).cumsum(1))


def test_a_long_recurrence_keeps_its_wide_state():
    b = np.full((1 << 18, 3), 0.1, np.float32)
    schedule = sf.CpuSchedule("_0", channels="_0")
    found = sf.ops.linear_recurrence.compile(np.ones_like(b), b, axis=0, schedule=schedule)(np.ones_like(b), b, axis=0)
    np.testing.assert_allclose(found, b.astype(np.float64).cumsum(0), rtol=2e-7)


@pytest.mark.parametrize("lanes", ["b", "c"])
def test_the_schedule_takes_any_other_number_of_channels(lanes):
    compiled = holding(running, normal(40, 20, 3), lanes=lanes)
    for channels in (4, 1, 0, 33, 3):
        x = normal(40, 20, channels)
        assert_close(compiled(x), x.astype(np.float64).cumsum(1))


def test_an_axis_that_is_folded_elsewhere_is_not_held_at_a_rounded_size():
    @sf.kernel("b n c -> b n c")
    def twice(x):
        return add.scan(add.scan(x, over="n"), over="c")

    x = normal(300, 20, 7)
    assert not any(schedule.channels for schedule in twice.schedules(x))
    assert_close(twice(x), x.astype(np.float64).cumsum(1).cumsum(2))


def test_unknown_channels_are_refused():
    with pytest.raises(sf.ArgumentError, match="`channels` must be one of"):
        running.compile(sf.like((40, 20, 3)), schedule=sf.CpuSchedule("n", channels="z"))


@pytest.mark.parametrize("target", ["x86-64-v4", "aarch64", slow("x86-64-v2")])
@pytest.mark.parametrize("lanes", ["b", "n"])
def test_other_registers(lanes, target):
    assert "shufflevector" in holding(running, sf.like((40, 50, 3)), lanes=lanes, target=target).source


@pytest.mark.parametrize("target", ["aarch64", slow("x86-64-v2")])
def test_registers_of_two_lanes(target):
    assert "double" in holding(running, sf.like((40, 50, 3), "float64"), lanes="b", target=target).source


def test_a_block_of_one_row():
    x = normal(40, 20, 3)
    compiled = running.compile(x, schedule=sf.CpuSchedule("b", "b", channels="c"))
    assert_close(compiled(x), x.astype(np.float64).cumsum(1))


@LANES
def test_the_schedule_takes_channels_where_its_rows_were(lanes):
    compiled, x = holding(running, normal(40, 20, 3), lanes=lanes), np.asfortranarray(normal(3, 40, 50))
    assert_close(compiled(x), x.astype(np.float64).cumsum(1))


def test_a_listed_schedule_takes_a_broadcast_batch():
    x = normal(7, 33, 9)
    compiled = sf.ops.cumsum.compile(x, axis=1, schedule=sf.ops.cumsum.schedules(x, axis=1)[0])
    x = np.broadcast_to(x[:1], x.shape)
    assert_close(compiled(x, axis=1), x.astype(np.float64).cumsum(1))


def test_few_channels_are_held_by_default():
    assert sf.ops.softmax.schedules(sf.like((50_000, 3, 2)), axis=1)[0].channels == "_1"
