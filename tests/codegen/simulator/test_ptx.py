"""Inline PTX means in the simulator what NumPy says it should."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import scanfold as sf
from scanfold.codegen.simulator.building import build
from scanfold.codegen.simulator.translation import translate

STATEMENTS = {
    "to_half": 'unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); word = h;',
    "to_brain": 'unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x)); word = h;',
    "from_half": 'asm("cvt.f32.f16 %0, %1;" : "=f"(*(float*)&word) : "h"((unsigned short)(word)));',
    "to_pair": 'asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x), "f"(fmaxf(1.0f, -1.0f)));',
    "exp2": 'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); word = __float_as_uint(x);',
    "max_nan": 'asm("max.NaN.f32 %0, %1, 0f3F800000;" : "=f"(x) : "f"(x)); word = __float_as_uint(x);',
    "max": 'asm("max.f32 %0, %1, 0f3F800000;" : "=f"(x) : "f"(x)); word = __float_as_uint(x);',
    "signed_byte": 'asm volatile("ld.global.nc.L1::no_allocate.s8 %0, [%1+1];" : "=r"(word) : "l"(words + at));',
}
FLOATS = np.concatenate(
    [
        np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32),
        np.arange(0x7C00, dtype=np.uint16).view(np.float16)[::3].astype(np.float32) * np.float32(1 + 2**-11),
        np.array([0, -0.0, np.inf, -np.inf, np.nan, 65519.99, 65520, 2**-25, 3 * 2**-25, 1 + 2**-11, 3.4e38], "f4"),
    ]
)


@pytest.fixture(scope="module")
def apply():
    functions = (
        f'extern "C" void test_{name}(unsigned* words, int count) {{ for (int at = 0; at < count; ++at) {{'
        f"unsigned word = words[at]; float x = __uint_as_float(word); {text} words[at] = word; }} }}\n"
        for name, text in STATEMENTS.items()
    )
    library = ctypes.CDLL(build({"ptx.cu": "__global__ void unused() {}\n" + "".join(functions)}, "sm_90", "library"))

    def call(name, values):
        words = values.view(np.uint32).copy()
        library[f"test_{name}"](words.ctypes, len(words))
        return words

    with np.errstate(all="ignore"):
        yield call


@pytest.mark.parametrize(("name", "dtype"), [("to_half", np.float16), ("to_brain", ml_dtypes.bfloat16)])
def test_floats_round_to_halves_to_the_nearest_even(apply, name, dtype):
    got = apply(name, FLOATS).astype(np.uint16).view(dtype)
    np.testing.assert_array_equal(got.astype("f4"), FLOATS.astype(dtype).astype("f4"))


def test_every_half_widens_exactly(apply):
    bits = np.arange(2**16, dtype=np.uint32)
    np.testing.assert_array_equal(apply("from_half", bits).view("f4"), bits.astype("u2").view("f2").astype("f4"))


def test_the_first_of_a_pair_is_the_upper_half(apply):
    assert apply("to_pair", np.float32([2])).view(np.float16).tolist() == [1, 2]


def test_ftz_flushes_subnormal_results(apply):
    assert apply("exp2", np.float32([3, -126, -127, -np.inf])).view("f4").tolist() == [8, 2.0**-126, 0, 0]


def test_max_keeps_a_nan_only_when_asked(apply):
    np.testing.assert_array_equal(apply("max_nan", FLOATS).view("f4"), np.maximum(FLOATS, 1))
    np.testing.assert_array_equal(apply("max", FLOATS).view("f4"), np.where(FLOATS > 1, FLOATS, 1))


def test_a_signed_byte_extends(apply):
    assert apply("signed_byte", np.uint32([0x1122F344]))[0] == 0xFFFFFFF3


@pytest.mark.parametrize(
    "instruction",
    ["wgmma.fence.sync.aligned", "cvt.rz.f16.f32 %0, %1", "div.rz.f32 %0, %1, %1", "lop3.b32 %0, %1, 0, 0, 0x0F"],
)
def test_an_unknown_instruction_is_refused_and_not_guessed(instruction):
    with pytest.raises(sf.ToolchainError, match="does not know the PTX instruction"):
        translate(f'asm("{instruction};" : "=r"(a) : "r"(b));')


def test_comments_are_not_code_and_lines_keep_their_numbers():
    source = '// asm("bad;");\n/* __shared__ int a[2];\n*/ asm("barrier.cluster.wait;"\n ::: "memory");\n'
    lines = translate(source + 'const char* s = "//";').splitlines()
    assert "wait_for_cluster" in lines[2] and lines[4] == 'const char* s = "//";' and "shared" not in "".join(lines)
