"""The types that operations compute in and return, which are torch's."""

import scanfold as sf


def floating(x: sf.Value) -> sf.Value:
    """Integers and flags as floats."""
    return sf.cast(x, float) if x.kind in ("bool", "int") else x


def widened(x: sf.Value) -> sf.Value:
    """Half precision as float32, for a state that is handed back and used again."""
    return sf.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else floating(x)


def typed_as(result: sf.Value, x: sf.Value) -> sf.Value:
    """`result` in the type of the main input, whatever the types of the parameters."""
    return sf.cast(result, floating(x).dtype, rounding=False)
