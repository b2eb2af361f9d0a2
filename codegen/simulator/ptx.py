"""Gives PTX instructions their meaning in C++, by opcode, so that the kernels' inline `asm` runs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scanfold.dsl.errors import ToolchainError

_TYPES = {
    **{f"{kind}{bits}": f"{'' if kind == 's' else 'u'}int{bits}_t" for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f32": "float", "f64": "double", "f16": "uint16_t", "bf16": "uint16_t"},
    **{"f16x2": "uint32_t", "bf16x2": "uint32_t"},
}
_HALVES = {"f16": "Half", "bf16": "Brain"}
_ORDERS = {"relaxed": "kRelaxed", "acquire": "kAcquire", "release": "kRelease", "acq_rel": "kAcquireRelease"}
_FORMULAS = {
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "rcp": "1 / {0}",
    "div": "{0} / {1}",
    "max": "::max({0}, {1})",
    "min": "::min({0}, {1})",
}
_ARITHMETIC_MODIFIERS = {"approx", "full", "ftz", "rn", "NaN", *_TYPES} - {"f16", "bf16", "f16x2", "bf16x2"}


class _Unknown(Exception):
    """An instruction, or a form of one, that has no translation."""


@dataclass(frozen=True)
class _Instruction:
    """`registers` are the C++ expressions that %0, %1 and so on stand for."""

    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    registers: Sequence[str]

    @property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if modifier in _TYPES]

    @property
    def c_type(self) -> str:
        return _TYPES[self.types[-1]]

    @property
    def order(self) -> str | None:
        return next((f"simt::{_ORDERS[modifier]}" for modifier in self.modifiers if modifier in _ORDERS), None)

    @property
    def shared(self) -> bool:
        return any(modifier.startswith("shared") for modifier in self.modifiers)

    def read(self, operand: str, c_type: str) -> str:
        if re.fullmatch(r"%\d+", operand):
            return f"simt::bits<{c_type}>({self.registers[int(operand[1:])]})"
        if re.fullmatch(r"0[fd][0-9A-F]+", operand, re.IGNORECASE):
            return f"simt::bits<{c_type}>(0x{operand[2:]}ull)"
        return f"({c_type})({int(operand, 0)})"

    def write(self, operand: str, c_type: str, value: str) -> str:
        return f"simt::put({self.registers[int(operand[1:])]}, ({c_type})({value}));"

    def address(self, operand: str, size: str, shared: bool) -> str:
        base, _, offset = (part.strip() for part in operand.strip("[]").partition("+"))
        displacement = self.read(offset or "0", "int32_t")
        if shared:
            return f"simt::from_shared({self.read(base, 'uint32_t')} + {displacement}, {size})"
        return f"({self.read(base, 'char*')} + {displacement})"

    def pointer(self, operand: str, count: int = 1) -> str:
        """Declares `simt_at`, the checked address of `count` elements."""
        size = f"{count} * sizeof({self.c_type})"
        return f"auto* simt_at = simt::aligned<{self.c_type}>({self.address(operand, size, self.shared)}, {size});"


def _elements(operand: str) -> list[str]:
    return [element.strip() for element in operand.strip("{}").split(",")]


def _load(instruction: _Instruction) -> str:
    targets, order = _elements(instruction.operands[0]), instruction.order
    value = f"simt::atomic_load(simt_at + {{}}, {order})" if order else "simt_at[{}]"
    writes = (instruction.write(target, instruction.c_type, value.format(at)) for at, target in enumerate(targets))
    return instruction.pointer(instruction.operands[1], len(targets)) + "".join(writes)


def _store(instruction: _Instruction) -> str:
    values = [instruction.read(element, instruction.c_type) for element in _elements(instruction.operands[1])]
    form = (
        f"simt::atomic_store(simt_at + {{}}, {{}}, {instruction.order});" if instruction.order else "simt_at[{}] = {};"
    )
    writes = (form.format(at, value) for at, value in enumerate(values))
    return instruction.pointer(instruction.operands[0], len(values)) + "".join(writes)


def _convert(instruction: _Instruction) -> str:
    (wanted, given), (target, *sources) = instruction.types, instruction.operands
    if set(instruction.modifiers) - {"rn", wanted, given} or not all("f" in name for name in (wanted, given)):
        raise _Unknown
    values = [instruction.read(source, _TYPES[given]) for source in sources]
    if given in _HALVES:
        values = [f"simt::widen(simt::{_HALVES[given]}{{{value}}})" for value in values]
    if half := _HALVES.get(wanted.removesuffix("x2")):
        values = [f"uint32_t(simt::to_{half.lower()}({value}))" for value in values]
    return instruction.write(target, _TYPES[wanted], " << 16 | ".join(values))


def _move(instruction: _Instruction) -> str:
    target, source = instruction.operands
    return instruction.write(target, instruction.c_type, instruction.read(source, instruction.c_type))


def _arithmetic(instruction: _Instruction) -> str:
    if set(instruction.modifiers) - _ARITHMETIC_MODIFIERS:
        raise _Unknown
    flushed = "simt::flush({})" if "ftz" in instruction.modifiers else "({})"
    values = [flushed.format(instruction.read(source, instruction.c_type)) for source in instruction.operands[1:]]
    result = _FORMULAS[instruction.name].format(*values)
    if "NaN" in instruction.modifiers:
        result = f'__builtin_isunordered({", ".join(values)}) ? __builtin_nanf("") : {result}'
    return instruction.write(instruction.operands[0], instruction.c_type, flushed.format(result))


def _map_to_block(instruction: _Instruction) -> str:
    target, address, rank = instruction.operands
    local = instruction.read(address, "uint32_t" if instruction.shared else "void*")
    local = local if instruction.shared else f"simt::to_shared({local})"
    remote = f"simt::in_block({local}, {instruction.read(rank, 'uint32_t')})"
    return instruction.write(
        target, instruction.c_type, remote if instruction.shared else f"simt::from_shared({remote}, 1)"
    )


def _barrier(instruction: _Instruction) -> str:
    steps: dict[tuple[str, ...], str] = {
        ("cluster", "arrive"): f"simt::arrive_at_cluster({int('relaxed' not in instruction.modifiers)});",
        ("cluster", "wait"): "simt::wait_for_cluster();",
    }
    return steps[instruction.modifiers[:2]]


def _fence(instruction: _Instruction) -> str:
    if instruction.modifiers != ("release", "sync_restrict::shared::cta", "cluster"):
        raise _Unknown
    return "simt::release_shared();"


def _logic(instruction: _Instruction) -> str:
    """Only the table that gives the first operand."""
    target, source, *_, table = instruction.operands
    if int(table, 0) != 0xF0:
        raise _Unknown
    return instruction.write(target, instruction.c_type, instruction.read(source, instruction.c_type))


def _prefetch(instruction: _Instruction) -> str:
    """It reads a byte, so that the address sanitizer sees where it points."""
    return f"(void)*(const volatile char*){instruction.address(instruction.operands[0], '1', False)};"


def _copy(instruction: _Instruction) -> str:
    if instruction.modifiers == ("async", "wait_all"):
        return "simt::finish_copies();"
    if instruction.modifiers not in [("async", cache, "shared", "global") for cache in ("ca", "cg")]:
        raise _Unknown
    target, source, size = instruction.operands
    size = instruction.read(size, "size_t")
    ends = instruction.address(target, size, True), instruction.address(source, size, False)
    return "simt::start_copy({}, {}, {size});".format(*ends, size=size)


_MEANINGS: dict[str, Callable[[_Instruction], str]] = {
    **dict.fromkeys(_FORMULAS, _arithmetic),
    "ld": _load,
    "st": _store,
    "cvt": _convert,
    "mov": _move,
    "mapa": _map_to_block,
    "barrier": _barrier,
    "fence": _fence,
    "lop3": _logic,
    "cp": _copy,
    "prefetch": _prefetch,
}


def meaning(template: str, registers: Sequence[str]) -> str:
    """C++ statements, on one line, for the text of an `asm` statement and the expressions of its operands."""
    statements = []
    for text in filter(None, map(str.strip, template.split(";"))):
        opcode, *rest = text.split(maxsplit=1)
        name, *modifiers = opcode.split(".")
        operands = tuple(found.strip() for found in re.findall(r"\s*(\{.*?\}|[^,]+)", "".join(rest)))
        try:
            statements.append(f"{{{_MEANINGS[name](_Instruction(name, tuple(modifiers), operands, registers))}}}")
        except (_Unknown, LookupError, ValueError):
            raise ToolchainError(f"the simulator does not know the PTX instruction `{text}`") from None
    return f"{{{''.join(statements)}}}"
