"""The arguments that the command line's options stand for."""

import pytest

import scanfold as sf
from scanfold.shapes import arguments


@sf.kernel("b (g h) t, () -> b g t")
def pooled(x, scale, *, g, mode):
    return sf.sum(x, over="h") * scale if mode == "sum" else sf.max(x, over="h")


def described(kernel, *options):
    values = arguments(kernel.spec, *options)
    return {
        name: (value.shape, value.dtype) if hasattr(value, "shape") else value
        for name, value in values.items()
        if value is not None
    }


@pytest.mark.parametrize(
    "shape",
    [
        "rows=4096,n=1024",
        " n = 1_024 , rows = 2^12, ",
        "rows=2**12 n=1024",
        "x=4096x1024",
        "x=(4096, 1024)",
        "x=4096 × 1024",
    ],
)
def test_one_shape_in_many_spellings(shape):
    assert described(sf.ops.softmax, shape) == {"x": ((4096, 1024), "float32"), "axis": -1}


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [("n=7", "", (7,)), ("x=7", "", (7,)), ("b=2,h=3,n=7", "", (2, 3, 7)), ("b=2,h=3,n=7", "axis=1", (2, 7, 3))],
)
def test_names_that_are_no_axes_make_the_batch(shape, settings, expected):
    assert described(sf.ops.softmax, shape, "", settings)["x"][0] == expected


def test_one_shape_gives_those_of_the_other_arguments():
    found = described(sf.ops.linear_recurrence, "a=2x9x3", "bf16", "axis=1, reverse=true", "initial")
    assert found["a"] == found["b"] == ((2, 9, 3), "bfloat16")
    assert found["initial"] == ((2, 3), "bfloat16")
    assert found["reverse"] is True


def test_dtypes_by_argument_and_optional_arrays():
    found = described(sf.ops.selective_scan, "b=2,d=3,t=5,n=4", "float16, A = torch.float32", "", "D")
    assert (found["u"], found["A"]) == (((2, 3, 5), "float16"), ((3, 4), "float32"))
    assert found["D"] == ((3,), "float16")
    assert "z" not in found


def test_labels_are_integers_without_being_told():
    found = described(sf.ops.cross_entropy, "rows=4,n=9")
    assert found == {"logits": ((4, 9), "float32"), "labels": ((4,), "int64"), "ignore_index": -100}


def test_a_name_that_is_both_an_axis_and_an_argument():
    by_axis = described(sf.ops.attention, "b=1,g=2,h=4,q=1,k=99,e=8,v=8")
    assert by_axis == described(sf.ops.attention, "q=1x8x1x8,k=1x2x99x8,v=1x2x99x8")


def test_a_signature_that_reads_its_arguments_needs_their_shapes():
    ranked = sf.kernel(lambda x: "n -> n" if x.ndim == 1 else "r n -> r n")(lambda x: -x)
    assert described(ranked, "x=5") == {"x": ((5,), "float32")}
    with pytest.raises(sf.SpecError, match="Give each array's shape"):
        described(ranked, "n=5")


def test_constants_and_numbers():
    found = described(pooled, "b=2,g=3,h=4,t=5", "", "mode=sum")
    assert found == {"x": ((2, 12, 5), "float32"), "scale": 0.5, "g": 3, "mode": "sum"}
    assert described(pooled, "x=2x12x5", "", "g=3,mode='sum',scale=2.0")["scale"] == 2.0


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (sf.ops.softmax, ["rows=4,m=8"], "needs a size for n. For example: --shape rows=4096,n=64"),
        (sf.ops.softmax, ["rows=4,096,n=8"], "rows=4,096. Write a size as 4096"),
        (sf.ops.softmax, ["n=-1"], "n=-1"),
        (sf.ops.softmax, ["4096x1024"], "NAME=VALUE"),
        (sf.ops.softmax, ["n=4,n=8"], "twice"),
        (sf.ops.softmax, ["y=4x8"], "it takes: x"),
        (sf.ops.softmax, ["rows=10^12,n=10^12"], "the limit is"),
        (sf.ops.softmax, ["n=8", "float8"], "float8 is not supported"),
        (sf.ops.softmax, ["n=8", "", "dim=0"], "it takes: x, axis"),
        (sf.ops.softmax, ["n=8", "", "axis=last"], "must be an integer"),
        (pooled, ["b=2,g=3,h=4,t=5"], "--set mode=VALUE"),
        (pooled, ["rows=2,g=3,h=4,t=5"], "names `rows`, but the axes"),
    ],
)
def test_a_mistake_is_named(kernel, options, message):
    with pytest.raises(sf.ArgumentError, match=message):
        arguments(kernel.spec, *options)
