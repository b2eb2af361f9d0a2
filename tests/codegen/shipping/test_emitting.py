"""Emitted modules: their files, their C interface at any size, and their builds with nvcc, CMake and the simulator."""

import ctypes
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from support.backends import assert_close, normal
from support.operators import add, affine
from support.shipped import gates, largest, looped, normalized, recurrence, running_sum, softmax_of

import scanfold as sf
from scanfold.codegen import toolchain
from scanfold.codegen.simulator.building import build
from scanfold.codegen.simulator.running import SimulationError, execute
from scanfold.codegen.tools import run_tool
from scanfold.dsl.proofs import Proof
from scanfold.schedules import records
from scanfold.schedules.choice import Choices

EXAMPLE = Path(__file__).parents[3] / "examples" / "cpp"
BAD_SHAPE, BAD_POINTER, BAD_WORKSPACE, TOO_LARGE = -1, -2, -3, -4


def texts(folder, *names):
    return {name: (folder / name).read_text() for name in names}


def self_test(folder, name, edit=lambda text: text):
    files = texts(folder, f"{name}.cu", f"{name}.h", f"{name}_test.cu")
    return execute([build(files | {f"{name}.cu": edit(files[f"{name}.cu"])}, "sm_90")])


def words(*numbers):
    return (ctypes.c_int64 * len(numbers))(*numbers)


class Library:
    """A module's C interface on the simulator, with dense arrays."""

    def __init__(self, compiled):
        self.path = build(compiled.module.files, "sm_90", "library")
        library, name = ctypes.CDLL(self.path), compiled.module.name
        self.launch, self.workspace_bytes = library[f"{name}_launch"], library[f"{name}_workspace_bytes"]
        self.workspace_bytes.restype = ctypes.c_size_t

    def __call__(self, arrays, shape, shortfall=0):
        size = self.workspace_bytes(words(*shape))
        memory = np.full(size + 256, 0xFF, np.uint8)
        workspace = memory[-memory.ctypes.data % 256 :].ctypes
        given = [item.ctypes if isinstance(item, np.ndarray) else item for item in arrays]
        return self.launch(*given, words(*shape), None, workspace, ctypes.c_size_t(size - shortfall), None)


@pytest.fixture(scope="module")
def scan():
    return recurrence.compile(sf.like((2, 200_000)), sf.like((2, 200_000)), 0.0, target="sm_90")


@pytest.fixture(scope="module")
def emitted(scan, tmp_path_factory):
    """Made with no CUDA compiler in reach."""
    folder = tmp_path_factory.mktemp("emit") / "a folder"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "_find_nvcc", lambda: None)
        patch.setattr(toolchain, "_nvrtc_version", lambda: None)
        assert sorted(scan.emit(str(folder))) == sorted(folder.iterdir())
    return folder


def test_the_header_states_the_spec_the_proof_and_the_schedule(scan, emitted):
    header = (emitted / "recurrence.h").read_text()
    assert "affine.scan((a, b)" in header and "`affine` is proved associative; its order is kept" in header
    assert repr(scan.schedule) in header
    assert (emitted / "recurrence.cu").read_text() == scan.source
    run_tool(["gcc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", "-x", "c", emitted / "recurrence.h"])


def test_an_assumed_operator_is_not_called_proved(monkeypatch):
    hoped = sf.operator(identity=0, assume=True)(lambda left, right: left + right)
    monkeypatch.setattr("scanfold.operators.stored_proof", lambda *_: Proof("unknown", False))
    source = sf.kernel("t -> t")(lambda x: hoped.scan(x, over="t")).compile(sf.like(8), target="sm_90").source
    assert "is ASSUMED, not proved, to be associative" in source


def test_the_manifest_describes_the_files_and_the_interface(emitted):
    manifest = json.loads((emitted / "recurrence.json").read_text())
    assert manifest["shape"] == ["batch", "t"]
    assert [array["name"] for array in manifest["arrays"]] == ["a", "b", "start", "out0", "out1"]
    assert {"recurrence.cu", "recurrence.h", "recurrence_test.cu"} <= manifest["sha256"].keys()
    for name, digest in manifest["sha256"].items():
        assert hashlib.sha256((emitted / name).read_bytes()).hexdigest() == digest


def test_the_self_test_passes_and_fails_on_a_wrong_module(emitted):
    assert self_test(emitted, "recurrence").count("ok: ") == 2
    with pytest.raises(SimulationError, match=r"FAILED: .* out0\["):
        self_test(emitted, "recurrence", lambda text: text.replace("(arrays.b)", "(arrays.a)"))


@pytest.mark.parametrize("shape", [(1, 1), (5, 33), (2, 9000), (3, 0), (0, 5), (0, 0)])
def test_a_module_is_right_at_any_size(scan, shape):
    (a, b), states, last = gates(*shape), np.full(shape, np.nan, "f4"), np.full(shape[0], np.nan, "f4")
    assert Library(scan)([a, b, ctypes.c_double(3), states, last], shape) == 0
    assert_close((states, last), looped(a, b, 3))


def test_bad_calls_get_codes_and_launch_nothing(scan):
    library, (a, b), start = Library(scan), gates(2, 9000), ctypes.c_double(0)
    results = [np.zeros((2, 9000), "f4"), np.zeros(2, "f4")]
    assert library([a, b, start, *results], (2, -1)) == BAD_SHAPE
    assert library([a, None, start, *results], (2, 9000)) == BAD_POINTER
    assert library([a, ctypes.c_void_p(b.ctypes.data + 1), start, *results], (2, 9000)) == BAD_POINTER
    assert library([a, b, start, *results], (2, 9000), shortfall=1) == BAD_WORKSPACE
    for shape in ((2**40, 2**40), (2**40, 1)):
        assert library.launch(a.ctypes, b.ctypes, start, a.ctypes, a.ctypes, words(*shape), *[None] * 4) == TOO_LARGE
    assert not results[0].any()


def test_an_empty_axis_with_no_identity_is_an_error():
    library, x, found = Library(largest.compile(sf.like((2, 50)), target="sm_90")), normal(2, 50), np.zeros(2, "i8")
    assert library([x, found], (2, 0)) == BAD_SHAPE
    assert library([x, found], (2, 50)) == 0 and (found == x.argmax(-1)).all()


def test_each_tuned_bucket_has_its_schedule_and_other_sizes_the_nearest(monkeypatch, tmp_path):
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(tmp_path))
    chosen = {}
    for length in (64, 4096):
        compiled = normalized.compile(sf.like((4, length)), target="sm_90")
        choices = Choices(compiled.problem.program, compiled.problem.sizes, compiled.target)
        chosen[length] = choices.ranked()[2][0]
        fields = (records.bucket_of(choices), repr(chosen[length]), True, 1e-6, compiled.problem.sizes, "2026", "0")
        records.store(records.facts(choices.program), records.Record("sm_90", "A GPU", *fields))
    compiled = normalized.compile(sf.like((4, 512)), target="sm_90")
    assert all(f"(timed on A GPU):\n//     {schedule!r}" in compiled.source for schedule in chosen.values())
    probe = """extern "C" int choice(int64_t n) {
      using namespace normalized_module;
      return (choose({4, n}) == schedule_1::run) + 2 * (choose({4, n}) == schedule_2::run); }"""
    monkeypatch.setitem(vars(compiled.module), "source", compiled.source + probe)
    library = Library(compiled)
    choice = ctypes.CDLL(library.path).choice
    assert [choice(ctypes.c_int64(n)) for n in (5, 64, 300, 512, 2000, 4096)] == [1, 1, 0, 0, 2, 2]
    for length in (5, 64, 300, 4096, 9001):
        x, y = normal(4, length), np.empty((4, length), "f4")
        assert library([x, y], x.shape) == 0
        assert_close(y, softmax_of(x))


def test_the_self_test_picks_data_that_does_not_blow_up(tmp_path):
    @sf.kernel("t, t -> t")
    def growth(rate, b):
        return affine.scan((sf.exp(rate), b), over="t")[1]

    growth.compile(sf.like(900), sf.like(900), target="sm_90").emit(tmp_path)
    assert "ok: t = 900" in self_test(tmp_path, "growth")


def test_users_names_and_text_stay_text(tmp_path):
    @sf.kernel("int NULL, int NULL, int -> int NULL")
    def Σ(float, stream, EOF):
        r"""*/ #error asm("nothing;"); __shared__ $name \
        ??/"""
        return add.scan(float * stream, over="NULL") + EOF

    like = sf.like((2, 40), ml_dtypes.bfloat16)
    Σ.compile(like, like, sf.like(2, "int32"), target="sm_90").emit(tmp_path)
    assert "ok: int_ = 2, NULL_ = 40" in self_test(tmp_path, "Sigma")


def test_the_shape_follows_the_signature_when_a_size_is_one_and_a_kernel_may_be_called_workspace():
    @sf.kernel("r t -> r t")
    def workspace(x):
        return add.scan(x, over="t")

    compiled = workspace.compile(sf.like((1, 300)), target="sm_90", schedule=sf.CudaSchedule(32, 1, 4, "split", 2))
    x, y = normal(3, 70), np.empty((3, 70), "f4")
    assert Library(compiled)([x, y], x.shape) == 0
    assert_close(y, x.cumsum(-1, float))


def test_the_backward_is_a_second_module(tmp_path):
    running_sum.compile(sf.like((3, 300)), target="sm_90").emit(tmp_path, name="sums", backward=True)
    assert "float* grad_x" in (tmp_path / "sums_backward.h").read_text()
    library = ctypes.CDLL(build(texts(tmp_path, "sums_backward.cu"), "sm_90", "library"))
    seed, gradient = normal(3, 300), np.empty((3, 300), "f4")
    assert library.sums_backward_launch(seed.ctypes, seed.ctypes, gradient.ctypes, words(3, 300), *[None] * 4) == 0
    assert_close(gradient, seed[:, ::-1].cumsum(-1, float)[:, ::-1])


def test_emitting_overwrites_only_its_own_files(tmp_path):
    compiled = running_sum.compile(sf.like((3, 300)), target="sm_90")
    (tmp_path / "CMakeLists.txt").write_text("mine")
    compiled.emit(tmp_path, ptx=True, cubin=True)
    assert ".entry" in (tmp_path / "running_sum.ptx").read_text()
    assert (tmp_path / "running_sum.cubin").read_bytes().startswith(b"\x7fELF")
    compiled.emit(tmp_path)
    assert not (tmp_path / "running_sum.cubin").exists()
    (tmp_path / "running_sum.cu").write_text("mine")
    with pytest.raises(sf.ArgumentError, match="running_sum.cu is not scanfold's"):
        compiled.emit(tmp_path)
    assert set(texts(tmp_path, "running_sum.cu", "CMakeLists.txt").values()) == {"mine"}
    with pytest.raises(sf.ArgumentError, match="cannot emit into"):
        compiled.emit(tmp_path / "running_sum.h")
    with pytest.raises(sf.ArgumentError, match="C identifier"):
        compiled.emit(tmp_path, name="../escape")


def like(*shapes, dtype="float32"):
    return [sf.like(shape, dtype) for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "arguments", "backward"),
    [
        ("logcumsumexp", like((8, 5000), dtype="float16"), True),
        ("cummax", like((8, 500), dtype="int16"), False),
        ("var_mean", like((8, 100_000), dtype="float64"), True),
        ("cumprod", like((3, 5, 70), dtype="complex64"), True),
        ("cross_entropy", [*like((16, 50_000), dtype="bfloat16"), sf.like(16, "int64")], True),
        ("layer_norm", like((512, 768), 768, 768), True),
        ("selective_scan", like((2, 64, 512), (2, 64, 512), (64, 16), (2, 16, 512), (2, 16, 512)), True),
        ("attention", like((2, 4, 1, 32), (2, 2, 3000, 32), (2, 2, 3000, 32)), False),
    ],
)
def test_each_kind_of_module_passes_its_self_test_and_builds_with_nvcc(tmp_path, operation, arguments, backward):
    getattr(sf.ops, operation).compile(*arguments, target="sm_90").emit(tmp_path, backward=backward)
    for name in (path.stem for path in tmp_path.glob("*.json")):
        assert "ok: " in self_test(tmp_path, name)
        assert toolchain.link(texts(tmp_path, f"{name}.cu", f"{name}.h", f"{name}_test.cu"), "sm_90").exists()


def load_python(folder, name):
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}_cuda.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_python_calls_the_library_without_scanfold(scan, tmp_path, monkeypatch):
    scan.emit(tmp_path, library=True)
    assert load_python(tmp_path, "recurrence")._workspace_bytes(words(2, 200_000)) > 0
    a, b = gates(3, 70)
    with pytest.raises(ValueError, match="`a` is on cpu"):
        load_python(tmp_path, "recurrence").run(torch.from_numpy(a), torch.from_numpy(b), 1.5)

    folder = shutil.copytree(tmp_path, tmp_path / "simulated")
    shutil.copy(Library(scan).path, folder / "librecurrence.so")
    empty = torch.empty

    def aligned(size, dtype, device):
        memory = empty(size + 256, dtype=dtype) if dtype == torch.uint8 else None
        return empty(size, dtype=dtype) if memory is None else memory[-memory.data_ptr() % 256 :][:size]

    monkeypatch.setattr(torch, "empty", aligned)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    padded, transposed = torch.from_numpy(np.pad(a, ((0, 0), (0, 3))))[:, :70], torch.from_numpy(b.T.copy()).T
    assert_close(load_python(folder, "recurrence").run(padded, transposed, 1.5), looped(a, b, 1.5))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("example") / "cpp")
    for operation in (sf.ops.softmax, sf.ops.cumsum):
        operation.compile(sf.like((4, 1000)), target="sm_90").emit(folder / "modules")
    modules = texts(folder / "modules", "softmax.cu", "softmax.h", "cumsum.cu", "cumsum.h")
    return folder, modules | texts(folder, "main.cc")


def test_two_modules_run_on_a_stream_and_in_a_graph_replayed_twice(example):
    output = execute([build(example[1], "sm_90", sanitize="thread")])
    assert "replay 1: the same bits\nreplay 2: the same bits" in output


def test_two_modules_link_with_nvcc(example):
    assert toolchain.link(example[1], "sm_90").read_bytes().startswith(b"\x7fELF")


@pytest.mark.gpu
def test_on_a_gpu_the_self_test_and_the_python_loader_pass(tmp_path):
    a, b = gates(3, 50_000)
    tensors = [torch.from_numpy(array).cuda() for array in (a, b)]
    compiled = recurrence.compile(*tensors, 1.5)
    compiled.emit(tmp_path, library=True)
    files = texts(tmp_path, "recurrence.cu", "recurrence.h", "recurrence_test.cu")
    subprocess.run([toolchain.link(files, compiled.target.arch)], check=True)
    assert_close(load_python(tmp_path, "recurrence").run(*tensors, 1.5), looped(a, b, 1.5))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_builds_the_example_and_the_self_tests(example, monkeypatch):
    folder = example[0]
    monkeypatch.setenv("CUDACXX", os.fspath(toolchain.nvcc()))
    run_tool(["cmake", "-B", "build", "-DSCANFOLD_SELF_TESTS=ON"], folder)
    run_tool(["cmake", "--build", "build"], folder)
    assert all((folder / "build" / name).exists() for name in ("distribution", "modules/softmax_test"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_cmake_project_in_plain_c_links_a_module(tmp_path, monkeypatch):
    running_sum.compile(sf.like((3, 300)), target="sm_90").emit(tmp_path / "my modules")
    (tmp_path / "main.c").write_text('#include "running_sum.h"\nint main() { return running_sum_workspace_bytes(0); }')
    (tmp_path / "CMakeLists.txt").write_text(
        'cmake_minimum_required(VERSION 3.21)\nproject(app C)\nadd_subdirectory("my modules")\n'
        "add_executable(app main.c)\ntarget_link_libraries(app PRIVATE scanfold::running_sum)\n"
    )
    monkeypatch.setenv("CUDACXX", os.fspath(toolchain.nvcc()))
    for command in (["cmake", "-B", "build"], ["cmake", "--build", "build"], [tmp_path / "build" / "app"]):
        run_tool(command, tmp_path)
