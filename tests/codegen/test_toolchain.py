"""NVRTC and nvcc give cubins, PTX and true resource counts; built files are cached, and a missing tool is named."""

import pytest

import scanfold as sf
from scanfold.codegen import toolchain
from scanfold.codegen.tools import cached_file

SOURCE = """
extern "C" __global__ void divide(float* x) { x[0] = sqrtf(x[1]) / x[2]; }
extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
  float held[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
"""
compilers = pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])


@compilers
def test_a_compiler_reports_spills_and_keeps_ieee_arithmetic(compiler):
    binary = toolchain.compile_device(SOURCE, "sm_90", compiler)
    assert binary.cubin.startswith(b"\x7fELF") and ".target sm_90" in binary.ptx
    assert "div.rn.f32" in binary.ptx and "sqrt.rn.f32" in binary.ptx and ".ftz" not in binary.ptx
    divide, crowded = binary.resources["divide"], binary.resources["crowded"]
    assert divide.spill_bytes == 0 and 0 < divide.registers < 32
    assert crowded.registers == 32 and crowded.spill_bytes >= 2 * 32 * 4


@compilers
def test_an_error_quotes_the_compiler(compiler):
    with pytest.raises(sf.ToolchainError, match="undeclared_name"):
        toolchain.compile_device("__global__ void broken() { undeclared_name(); }", "sm_90", compiler)


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr(toolchain, "_find_nvcc", lambda: None)
    monkeypatch.setattr(toolchain, "_nvrtc_version", lambda: None)
    with pytest.raises(sf.ToolchainError, match=r"scanfold\[cuda\]"):
        toolchain.compile_device(SOURCE, "sm_90")
    with pytest.raises(sf.ToolchainError, match=r"scanfold\[nvcc\]"):
        toolchain.link({"a.cu": SOURCE}, "sm_90")


def test_a_built_file_is_made_once_and_again_when_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("SCANFOLD_CACHE_DIR", str(tmp_path))
    made = []

    def fetch():
        return cached_file("built", "key", ".so", lambda path: made.append(path.write_text("whole")))

    assert fetch() == fetch() and len(made) == 1
    fetch().write_text("who")
    assert fetch().read_text() == "whole" and len(made) == 2
