import gc
import multiprocessing
import os
import stat
import subprocess
import sys

import pytest

import scanfold as sf
from scanfold.runtime import cache


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANFOLD_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_an_entry_is_made_once_for_each_key(root):
    made = []
    for key in ("a", "b", "a", "b"):
        assert cache.cached("cpu", key, lambda key=key: made.append(key) or key.upper()) == key.upper()
    assert made == ["a", "b"]


def test_only_the_user_can_read_it(root):
    (root / "cpu").mkdir(parents=True)
    (root / "cpu").chmod(0o777)
    cache.cached("cpu", "key", lambda: 1)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root / "cpu", *(root / "cpu").iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-3], lambda data: data[:-5] + b"X" + data[-4:]]
)
def test_a_damaged_entry_is_rebuilt(root, damage):
    cache.cached("cpu", "key", lambda: "the first")
    (entry,) = (root / "cpu").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("cpu", "key", lambda: "the second") == "the second"
    assert cache.cached("cpu", "key", lambda: "the third") == "the second"


def test_a_folder_that_cannot_be_made_is_named(root):
    root.write_text("a file")
    with pytest.raises(sf.ToolchainError, match="a cache.*SCANFOLD_CACHE_DIR"):
        cache.cached("cpu", "key", lambda: 1)


def _churn(seed):
    return all(
        cache.cached("cpu", key, lambda key=key: bytes([key]) * 300_000) == bytes([key]) * 300_000 for key in range(40)
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_several_processes_share_it(root):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert all(pool.map(_churn, range(8)))
    assert len(list((root / "cpu").iterdir())) == 40


def test_a_warm_call_imports_no_compiler():
    code = """
import sys
sys.modules["torch"] = None
import numpy as np, scanfold as sf
print(sf.ops.softmax(np.zeros((3, 4), np.float32)).sum(), sorted({"tvm", "sympy", "z3"} & set(sys.modules)))
"""
    outputs = [subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2)]
    assert outputs[1] == "3.0 []\n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_build_collects_garbage(root):
    def build():
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
        return gc.isenabled(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert cache.cached("cpu", "forked", build) == (False, 1)
    assert gc.isenabled()


def test_a_build_leaves_the_hook_on_exceptions_alone():
    code = "import sys; sys.modules['torch'] = None; import scanfold.codegen.builder"
    subprocess.run([sys.executable, "-c", f"{code}; assert sys.excepthook is sys.__excepthook__"], check=True)
