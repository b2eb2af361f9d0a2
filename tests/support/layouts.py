"""The same values in the memory layouts that users have. What lies between the elements is poison."""

import numpy as np


def _poison(shape, dtype):
    return np.full(shape, 99 if np.dtype(dtype).kind in "biu" else np.nan).astype(dtype)


def _filled(view, values):
    view[...] = values
    return view


def transposed(values):
    return values.copy(order="F")


def rotated(values):
    """The last dimension is the slowest, and the others keep their order."""
    return np.moveaxis(np.moveaxis(values, -1, 0).copy(), 0, -1)


def sliced(values):
    """Rows with a gap after each, which start off any vector boundary."""
    length = values.shape[-1]
    return _filled(_poison((*values.shape[:-1], length + 3), values.dtype)[..., 1 : length + 1], values)


def stepped(values):
    """No dimension has a stride of one element."""
    return _filled(_poison((*values.shape, 2), values.dtype)[..., 0], values)


def backwards(values):
    return np.flip(np.flip(values).copy())


def misaligned(values):
    memory = np.zeros(values.nbytes + 1, np.uint8)
    return _filled(np.ndarray(values.shape, values.dtype, memory, offset=1), values)


def read_only(values):
    copy = values.copy()
    copy.flags.writeable = False
    return copy


LAYOUTS = {
    "contiguous": np.ascontiguousarray,
    **{layout.__name__: layout for layout in (transposed, rotated, sliced, stepped, backwards, misaligned, read_only)},
}
