"""Rewrites what a C++ compiler cannot take of CUDA: inline PTX, shared variables and a kernel's attributes.

Every line keeps its number, so that reports point into the original.
"""

import re

from scanfold.codegen.simulator import ptx

_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT_OR_LITERAL = re.compile(rf"//[^\n]*|/\*.*?\*/|({_STRING}|'(?:\\.|[^'\\\n])')", re.DOTALL)
_ASM = re.compile(
    rf"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(((?:\s*{_STRING})+)([^;]*?)(?::\s*\"memory\"\s*)?\)\s*;"
)
_REGISTER = re.compile(r'"[=+]?[a-z]"\s*(\(.*?\))\s*(?=[,:]\s*["\s:]|[\s:]*$)', re.DOTALL)
_ALIGNMENT = re.compile(r"(?:__align__|alignas)\((\w+)\)")
_SHARED = re.compile(
    r"(?:(?:extern|static)\s+)?((?:(?:__align__|alignas)\(\w+\)\s*)?__shared__[^;\[]*?)(\w+)\s*((?:\[[^\]]*\])*)\s*;"
)
_KERNEL = re.compile(r'(?:extern\s+"C"\s+|static\s+)?__global__[^;{]*?(\w+)\s*\([^()]*\)\s*([;{])')
_KERNEL_ATTRIBUTE = re.compile(r"(__launch_bounds__|__cluster_dims__)\(([^()]*)\)")


def translate(source: str) -> str:
    text = _COMMENT_OR_LITERAL.sub(lambda found: found[1] or " " + _breaks(found), source)
    return _KERNEL.sub(_kernel, _SHARED.sub(_shared, _ASM.sub(_asm, text)))


def _breaks(found: re.Match[str]) -> str:
    return "\n" * found[0].count("\n")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _asm(found: re.Match[str]) -> str:
    template = re.sub(r"\\[nt]", " ", "".join(piece[1:-1] for piece in re.findall(_STRING, found[1])))
    return ptx.meaning(template, [_one_line(register) for register in _REGISTER.findall(found[2])]) + _breaks(found)


def _shared(found: re.Match[str]) -> str:
    qualified, name, extents = found.groups()
    element = _one_line(_ALIGNMENT.sub("", qualified).replace("__shared__", ""))
    alignment = next(iter(_ALIGNMENT.findall(qualified)), f"alignof({element})")
    size = "0" if extents == "[]" else f"sizeof({element}{extents})"
    address = f"simt::shared_variable(&simt_{name}, {size}, {alignment})"
    return f"static char simt_{name}; auto& {name} = *({element}(*){extents}){address};{_breaks(found)}"


def _kernel(found: re.Match[str]) -> str:
    """A definition gains a declaration before it, which tells the simulator of its attributes."""
    attributes, plain = dict(_KERNEL_ATTRIBUTE.findall(found[0])), _KERNEL_ATTRIBUTE.sub("", found[0])
    if found[2] == ";":
        return plain
    cluster, bounds = attributes.get("__cluster_dims__", "1"), attributes.get("__launch_bounds__", "1024")
    declared = f"simt::declare_kernel((const void*){found[1]}, dim3({cluster}), {bounds})"
    return f"{_one_line(plain[:-1])}; static bool simt_declared_{found[1]} = {declared}; {plain} simt::check_stack();"
