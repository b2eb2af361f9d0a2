"""Large results reuse freed memory, and never memory that anything can still reach."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

import scanfold as sf
from scanfold.runtime import pages

ONES = np.ones((2, pages.LARGE_BYTES // 4), np.float32)


def test_a_freed_result_is_reused():
    address = sf.ops.cumsum(ONES).ctypes.data
    assert address % 64 == 0
    assert sf.ops.cumsum(torch.from_numpy(ONES)).data_ptr() == address


@pytest.mark.parametrize(
    ("convert", "keep"),
    [
        (np.asarray, lambda y: y[1:].T[:3]),
        (np.asarray, lambda y: memoryview(y[0, :3])),
        (np.asarray, lambda y: torch.from_dlpack(y)[0, :3]),
        (torch.from_numpy, lambda y: y.detach()[0, :3]),
        (torch.from_numpy, lambda y: y.numpy()[0, :3]),
        (torch.from_numpy, lambda y: torch.empty(0).set_(y.untyped_storage())[:3]),
        (torch.from_numpy, lambda y: y.share_memory_()[0, :3]),
    ],
)
def test_a_view_keeps_its_data(convert, keep):
    view = keep(sf.ops.cumsum(convert(ONES)))
    gc.collect(0)
    later = [sf.ops.cumsum(convert(-ONES)) for _ in range(3)]
    assert np.asarray(view).ravel().tolist() == [1, 2, 3] and later[0][0, 2] == -3


def test_a_large_result_can_be_changed_in_place_under_autograd():
    x = torch.ones(ONES.shape, requires_grad=True)
    sf.ops.cumsum(x).mul_(2)[:, 2].sum().backward()
    assert x.grad[0, :4].tolist() == [2, 2, 2, 0]


def test_what_is_kept_is_bounded_by_the_limit_and_by_what_was_in_use():
    pages.release()
    tracemalloc.start()
    for megabytes in range(1, 40):
        pages.borrow(megabytes << 20)
    one_at_a_time = tracemalloc.get_traced_memory()[1]
    blocks = [pages.borrow(size) for size in [100 << 20] * 5 + [pages.SPARE_BYTES + 1]]
    del blocks
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert one_at_a_time < 42 << 20 and 100 << 20 < kept <= pages.SPARE_BYTES
