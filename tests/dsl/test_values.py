"""Traced values compute and promote as torch's tensors do."""

import itertools
import operator

import numpy as np
import pytest
import torch
from support.backends import assert_close, everywhere, in_the_reference, on_the_cpu, run, slow

import scanfold as sf

F = torch.nn.functional
UNARY = {
    name: getattr(torch, name)
    for name in "exp exp2 expm1 log log1p sqrt rsqrt sin cos tanh sigmoid abs isnan real conj".split()  # noqa: SIM905
}
ON_REALS = UNARY | {"softplus": lambda x: F.softplus(x, threshold=700), "silu": F.silu}
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
BITWISE = (operator.and_, operator.or_, operator.xor)
DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()  # noqa: SIM905
SPECIAL = [-np.inf, -80.0, -2.5, -1.0, -0.0, 0.0, 2.0**-20, 0.5, 1.0, 3.0, 80.0, np.inf, np.nan]


def elementwise(body, arguments, results):
    return sf.kernel(f"{', '.join(['n'] * arguments)} -> {', '.join(['n'] * results)}")(body)


def result_dtype(body, *dtypes):
    kernel = elementwise(body, len(dtypes), 1)
    values = kernel.spec.gather([sf.like(3, dtype) for dtype in dtypes], {})
    return kernel.spec.problem(values).results[0].dtype


def assert_each_close(got, expected, names):
    for name, result, wanted in zip(names, got, expected, strict=True):
        np.testing.assert_allclose(result, wanted.resolve_conj(), rtol=2e-6, atol=1e-37, err_msg=str(name))


def pairs(values, dtype):
    return (np.array(side, dtype) for side in zip(*itertools.product(values, repeat=2), strict=True))


@everywhere
def test_functions_of_floats(backend):
    kernel = elementwise(lambda x: [getattr(sf, name)(x) for name in ON_REALS], 1, len(ON_REALS))
    x = np.array(SPECIAL, np.float32)
    assert_each_close(run(backend, kernel, x), [f(torch.tensor(x).double()) for f in ON_REALS.values()], ON_REALS)


@in_the_reference
def test_functions_of_complex_numbers(backend):
    functions = UNARY | {"imag": torch.imag}
    kernel = elementwise(lambda z: [getattr(sf, name)(z) for name in functions], 1, len(functions))
    z = np.array([1 + 2j, -0.5 + 0.25j, -3 - 1j, 2j, 4, 1e-5 + 1e-5j])
    assert_each_close(run(backend, kernel, z), [f(torch.tensor(z)) for f in functions.values()], functions)


@on_the_cpu
def test_arithmetic_on_floats(backend):
    functions = (*ARITHMETIC, *COMPARISONS, operator.floordiv, operator.mod)
    kernel = elementwise(lambda x, y: [*(f(x, y) for f in functions), sf.maximum(x, y), sf.minimum(x, y)], 2, 14)
    x, y = pairs(SPECIAL, np.float32)
    references = (*functions, torch.maximum, torch.minimum)
    expected = [f(torch.tensor(x).double(), torch.tensor(y).double()) for f in references]
    assert_each_close(run(backend, kernel, x, y), expected, references)


@on_the_cpu
@pytest.mark.parametrize("dtype", ["int8", *map(slow, ["uint8", "int16", "int32", "uint32", "int64", "uint64"])])
def test_arithmetic_on_integers_wraps_floors_and_never_traps(backend, dtype):
    functions = (*ARITHMETIC[:3], *COMPARISONS, *BITWISE, operator.floordiv, operator.mod)
    functions += (operator.lshift, operator.rshift, lambda x, y: ~x, lambda x, y: -x, lambda x, y: abs(x))
    kernel = elementwise(lambda x, y: [*(f(x, y) for f in functions), sf.gcd(x, y)], 2, len(functions) + 1)
    limits = np.iinfo(dtype)
    x, y = pairs([v for v in (limits.min, -7, -1, 0, 1, 2, 6, 70, limits.max) if v >= limits.min], dtype)
    with np.errstate(all="ignore"):
        assert_close(run(backend, kernel, x, y), tuple(f(x, y) for f in (*functions, np.gcd)))


@in_the_reference
def test_powers(backend):
    exponents = (0, 1, 2, 3, 7, -1, -2, 0.5, 1.5, -0.5, 0.3)
    kernel = elementwise(lambda x: [*(x**power for power in exponents), 2**x, x**x], 1, len(exponents) + 2)
    x = torch.tensor([-2.0, 0.0, 0.25, 1.0, 3.0], dtype=torch.float64)
    expected = [*(x**power for power in exponents), 2**x, x**x]
    assert_each_close(run(backend, kernel, x.numpy()), expected, (*exponents, "2**x", "x**x"))


@in_the_reference
def test_powers_of_integers_are_exact_integers(backend):
    x = np.array([3, -5, 1_000_003])
    assert_close(run(backend, elementwise(lambda x: x**3, 1, 1), x), x**3)


@in_the_reference
def test_casts_truncate_and_round(backend):
    names = ("int32", "bool", "float16", "bfloat16")
    kernel = elementwise(lambda x: [sf.cast(sf.cast(x, name), "float32") for name in names], 1, len(names))
    x = torch.tensor([-2.7, -0.5, 0.0, 0.1, 1.00390625, 1.01171875, 2049.0, 70000.0])
    assert_each_close(run(backend, kernel, x.numpy()), [x.to(getattr(torch, name)).float() for name in names], names)


@pytest.mark.parametrize("first", DTYPES)
def test_two_arrays_promote_as_in_torch(first):
    for second in DTYPES:
        expected = torch.promote_types(getattr(torch, first), getattr(torch, second))
        assert f"torch.{result_dtype(lambda x, y: sf.where(x == y, x, y), first, second)}" == str(expected), second
        if (first, second) != ("bool", "bool"):
            assert f"torch.{result_dtype(lambda x, y: x * y, first, second)}" == str(expected), second


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("body", [lambda x: x * 2, lambda x: 0.5 + x, lambda x: x / 2, lambda x: x == 1])
def test_python_numbers_take_the_type_of_the_data(dtype, body):
    assert f"torch.{result_dtype(body, dtype)}" == str(body(torch.ones(3, dtype=getattr(torch, dtype))).dtype)


def test_flags_add_as_numbers():
    assert_close(elementwise(lambda x, y: x + y, 2, 1).reference([True, True], [True, False]), np.array([2, 1]))


def test_a_python_integer_beyond_the_type_does_not_wrap_in_a_comparison():
    kernel = elementwise(lambda x: (x < 300, x == -1, x % 1000), 1, 3)
    assert_close(kernel.reference(np.array([44, 255], np.uint8)), ([True, True], [False, False], [44, 255]))


def test_numpy_numbers_work_on_either_side():
    kernel = elementwise(lambda x: (np.float32(2) * x, x - np.int64(1), np.float64(1) < x), 1, 3)  # noqa: SIM300
    assert_close(kernel.reference([1.0, 3.0]), ([2.0, 6.0], [0.0, 2.0], [False, True]))


def test_where_lets_nothing_of_the_other_branch_through():
    kernel = elementwise(lambda x: sf.where(x > 0, sf.log(x), 0), 1, 1)
    assert_close(kernel.reference([-1.0, 0.0, np.nan, np.e]), np.array([0.0, 0.0, 0.0, 1.0]))


def test_a_python_integer_beyond_the_type_does_not_wrap_in_a_choice():
    kernel = elementwise(lambda x: (sf.maximum(x, -1), sf.minimum(x, 300), sf.where(x > 99, x, -1)), 1, 3)
    assert_close(kernel.reference(np.array([44, 255], np.uint8)), ([44, 255], [44, 255], [-1, 255]))
    assert elementwise(lambda x: x > -1, 1, 1).reference(np.array([0, 2**64 - 1], np.uint64)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_number_is_compared_with_data_as_the_data_would_hold_it(dtype):
    kernel = elementwise(lambda x: (x == 0.1, x > 0.1, x < 0.1), 1, 3)
    x = torch.tensor([0.0, 0.1, 0.2], dtype=dtype)
    assert_close(kernel.reference(x), ([False, True, False], [False, False, True], [True, False, False]))
    passed = sf.kernel("n, () -> n")(lambda x, threshold: x == threshold)
    assert passed(x, 0.1).tolist() == passed.reference(x, 0.1).tolist() == (x == 0.1).tolist() == [False, True, False]


def test_a_cast_to_a_numpy_dtype_is_not_one_to_the_kernels_own_precision():
    assert result_dtype(lambda x: sf.cast(x, float), "int32") == "float32"
    assert result_dtype(lambda x: sf.cast(x, np.dtype("float64")), "float32") == "float64"
    assert result_dtype(lambda x: sf.cast(x, np.dtype("complex128")), "float32") == "complex128"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_a_complex_number_as_an_argument_takes_the_precision_of_the_data(dtype):
    kernel, x = sf.kernel("n, () -> n")(lambda x, gain: x * gain), torch.ones(3, dtype=dtype)
    assert f"torch.{kernel.spec.problem(kernel.spec.gather([x, 2j], {})).results[0].dtype}" == str((x * 2j).dtype)
