"""Elements are merged in order, from the right state, wherever the edges of lanes, tiles and blocks fall."""

import itertools

import numpy as np
import pytest
from support.backends import assert_close, in_the_reference, normal, run, runners, slow, with_schedules
from support.loops import affine_loop
from support.operators import affine, first, polynomial_hash

import scanfold as sf

A, B = np.array([2, 3, 0.5, 4], np.float32), np.array([1, -1, 2, 5], np.float32)
LENGTH = 9000
EDGES = [2**power for power in range(2, 14)]
recurrence = sf.ops.linear_recurrence
along_each_axis = pytest.mark.parametrize("axis", [-1, slow(0)])


def across_edges(values, neutral, axis, starts=None):
    """Rows of neutral elements, with `values` lying across an edge in each possible way."""
    starts = starts or [edge - before for edge in EDGES for before in (1, 2, 3)]
    rows = np.full((len(starts), LENGTH), neutral, np.asarray(values).dtype)
    for row, start in zip(rows, starts, strict=True):
        row[start : start + len(values)] = values
    return np.ascontiguousarray(np.moveaxis(rows, -1, axis))


@in_the_reference
def test_four_steps(backend):
    assert run(backend, recurrence, A, B).tolist() == [1, 2, 3, 17]
    assert run(backend, recurrence, A, B, reverse=True).tolist() == [26, 12.5, 4.5, 5]
    assert run(backend, recurrence, A, B, initial=10).tolist() == [21, 62, 33, 137]
    leaky = np.array([1, np.nan, 3, 4], np.float32)
    assert_close(run(backend, recurrence, 1, leaky, reset=np.arange(4) == 2), np.array([1, np.nan, 3, 7]))


@with_schedules(cpu=3, simulator=1)
@along_each_axis
@pytest.mark.parametrize("options", [{}, {"reverse": True, "initial": 10.0}], ids=["forward", "reverse from 10"])
def test_four_steps_across_every_edge(way, axis, options):
    a, b = across_edges(A, 1, axis), across_edges(B, 0, axis)
    expected = affine_loop(a, b, axis, **options)[0]
    for function in runners(way, recurrence, a, b, axis, **options):
        np.testing.assert_array_equal(function(a, b, axis, **options), expected)


@with_schedules(cpu=2)
@along_each_axis
@pytest.mark.parametrize("reverse", [False, slow(True)])
def test_nothing_leaks_through_a_reset(way, axis, reverse):
    a = across_edges(np.array([np.inf, 1, np.nan, 1], np.float32), 1, axis)
    b = across_edges(np.array([1, np.nan, 3, 4], np.float32), 1, axis)
    options = {"reset": across_edges([reverse, False, not reverse, False], False, axis), "reverse": reverse}
    expected = affine_loop(a, b, axis, np.nan, **options)[0]
    assert np.isfinite(expected).sum() > LENGTH
    for function in runners(way, recurrence, a, b, axis, np.nan, **options):
        np.testing.assert_array_equal(function(a, b, axis, np.nan, **options), expected)


@sf.kernel("... t, ... t -> ... t, ...", axis="t")
def hashes(text, reset, axis, *, start, reverse, exclusive):
    initial = start and (1, start)
    states, final = polynomial_hash.scan((31, text), "t", initial, reverse, exclusive, reset, return_final=True)
    return states[1], final[1]


def hashes_by_loop(text, reset, axis, start, reverse, exclusive):
    text, reset = np.moveaxis(text, axis, 0), np.moveaxis(reset, axis, 0)
    states, state = np.empty_like(text), np.full(text.shape[1:], start or 0, np.int32)
    for t in range(len(text))[:: -1 if reverse else 1]:
        before = np.where(reset[t], 0, state)
        state = 31 * before + text[t]
        states[t] = before if exclusive else state
    return np.moveaxis(states, 0, axis), state


@with_schedules(cpu=2, simulator=1)
@along_each_axis
@pytest.mark.parametrize(
    "mix", [mix if all(mix) else slow(mix) for mix in itertools.product([False, True], repeat=4)], ids=str
)
def test_every_mix_of_scan_options_on_exact_data(way, axis, mix):
    anchored, reverse, exclusive, resets = mix
    options = {"axis": axis, "start": 7 if anchored else None, "reverse": reverse, "exclusive": exclusive}
    text = np.random.default_rng(0).integers(256, size=(5, 2500) if axis else (2500, 19), dtype=np.int32)
    reset = (text == 0) & resets
    expected = hashes_by_loop(text, reset, **options)
    for function in runners(way, hashes, text, reset if resets else None, **options):
        assert_close(function(text, reset if resets else None, **options), expected)


@with_schedules(cpu=2)
@along_each_axis
def test_a_reduction_that_does_not_commute_keeps_its_order(way, axis):
    @sf.kernel("... t, ... t -> ..., ...", axis="t")
    def ends(a, b, axis):
        return affine.reduce((a, b), over="t")[1], first.reduce(sf.index("t") + a, over="t")

    a, b = across_edges(A, 1, axis), across_edges(B, 0, axis)
    for function in runners(way, ends, a, b, axis):
        assert_close(function(a, b, axis), (np.full(3 * len(EDGES), 17.0), np.ones(3 * len(EDGES))))


@pytest.mark.parametrize("backend", ["reference", "cpu", slow("simulator")])
@pytest.mark.parametrize("cuts", [[], [333], range(1, 1000)], ids=["whole", "in two", "one at a time"])
def test_resuming_from_the_final_state(backend, cuts):
    a, b = 1 - 0.02 * abs(normal(2, 1000)), normal(2, 1000, seed=1)
    state, pieces = np.zeros(2, np.float32), []
    for gates, inputs in zip(np.split(a, cuts, -1), np.split(b, cuts, -1), strict=True):
        piece, state = run(backend, recurrence, gates, inputs, initial=state, return_final=True)
        pieces.append(piece)
    assert_close((np.concatenate(pieces, -1), state), affine_loop(a, b))
