"""What a CPU adds to the builder: memory, vector registers, and the making of an object file."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scanfold.codegen.builder import Builder, Value, tvm_type
from scanfold.codegen.compiler import PointerType, PrimType, nodes, tirx, tvm
from scanfold.codegen.lanes import LaneFunction, doublings
from scanfold.dsl import dtypes
from scanfold.schedules.targets import Target

# TVM can express neither a store that bypasses the cache, nor a fence, an atomic access or a call by address.
_IMPORTED = """
define linkonce_odr i64 @atomic_load(i64 %address) alwaysinline {
  %pointer = inttoptr i64 %address to ptr
  %value = load atomic i64, ptr %pointer seq_cst, align 8
  ret i64 %value
}
define linkonce_odr i64 @atomic_add(i64 %address, i64 %amount) alwaysinline {
  %pointer = inttoptr i64 %address to ptr
  %old = atomicrmw add ptr %pointer, i64 %amount seq_cst
  ret i64 %old
}
define linkonce_odr void @stream(i64 %address, <4 x i32> %value) alwaysinline {
  %pointer = inttoptr i64 %address to ptr
  store <4 x i32> %value, ptr %pointer, align 16, !nontemporal !0
  ret void
}
define linkonce_odr i64 @opaque(i64 %value) alwaysinline {
  %same = call i64 asm "", "=r,0"(i64 %value) memory(none) nounwind willreturn
  ret i64 %same
}
define linkonce_odr void @align_stack() alwaysinline {
  %block = alloca i8, align 64
  call void asm sideeffect "", "r"(ptr %block)
  ret void
}
define linkonce_odr void @drain() alwaysinline {
  fence seq_cst
  ret void
}
define linkonce_odr void @keep_order() alwaysinline {
  fence syncscope("singlethread") seq_cst
  ret void
}
define linkonce_odr i64 @call_at(i64 %address, i64 %first, i64 %second) alwaysinline {
  %function = inttoptr i64 %address to ptr
  %result = call i64 %function(i64 %first, i64 %second)
  ret i64 %result
}
!0 = !{i32 1}
"""
STREAM_BYTES = 16  # The size and the alignment of one such store.
_FFI_BOOL = 2  # Its tag.
_PACKED = {"float32": "ps", "float64": "pd"}


class Machine(Builder):
    """Builds one function with tvm-ffi's calling convention. `words` are its arguments, as 64-bit integers."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.has_tables = target.arch == "x86-64-v4"  # For `look_up`, `permute` and `scale`.
        handle, arguments, result = (tirx.Var(name, PointerType(PrimType("void"))) for name in ("self", "args", "out"))
        self._parameters = [handle, arguments, tirx.Var("count", "int32"), result]
        self.arguments = Value(self, tirx.reinterpret("uint64", arguments), "uint64").to("int64").held("arguments")
        self.words = self.memory(self.arguments, "int64", "words")
        # Otherwise spilled vectors are not aligned, and one that happens to cross a page halves a loop's speed.
        self.run(self.call("align_stack", "void"))

    def function(self, name: str) -> Any:
        """Ends the function."""
        self.emit(tirx.Return(self.const(0, "int32").expr))
        zero = self.const(0, "int32").expr
        body = tirx.AttrStmt(zero, "pragma_import_llvm", tvm.ir.StringImm(_IMPORTED), self.finish())
        function = tirx.PrimFunc(self._parameters, body, PrimType("int32"))
        return function.with_attr("global_symbol", f"__tvm_ffi_{name}")

    def pointer(self, address: Value, dtype: str = "uint8") -> Value:
        return Value(self, tirx.reinterpret(PointerType(PrimType(dtype)), address.to("uint64").expr), "int64")

    def give(self, flag: Value) -> None:
        """What the function returns to Python, in place of None."""
        place = Value(self, tirx.reinterpret("uint64", self._parameters[-1]), "uint64").to("int64")
        result = self.memory(place, "int64", "result")
        result.store(0, self.const(_FFI_BOOL, "int64"))
        result.store(1, flag.to("int64"))

    def fail(self, kind: str, message: str) -> None:
        """Leaves the function, and raises the Python exception `kind` in its caller."""
        texts = (tvm.ir.StringImm(text) for text in (kind, message))
        self.emit(tirx.Evaluate(tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", *texts)))
        self.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))

    def memory(self, address: Value, dtype: str, name: str) -> Memory:
        """LLVM is told that no two memories overlap, so each region must have just one."""
        stored = {"bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype)
        endless = (self.const(1 << 56, "int64").expr,)
        # The default alignment is 64 bytes, unchecked, which ordinary arrays do not have.
        buffer = tirx.decl_buffer(endless, stored, self.name(name), layout=None, data_alignment=dtypes.itemsize(stored))
        self.emit(tirx.DeclBuffer(buffer, data=self.pointer(address, stored).expr))
        return Memory(self, buffer, stored)

    def keep_order(self) -> None:
        """No access is moved across this, even where two memories do overlap. It takes no instruction."""
        self.run(self.call("keep_order", "void"))

    def drain(self) -> None:
        """Waits for the stores that go past the cache."""
        self.run(self.call("drain", "void"))

    def stack(self, dtype: str, count: int, name: str = "spare") -> Memory:
        return Memory(self, self.local(dtype, count, name), dtype)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """A pure LLVM intrinsic that has the type of its first operand."""
        result = tvm_type(args[0].dtype, args[0].lanes)
        return args[0].like(tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *(arg.expr for arg in args)))

    def look_up(self, table: Sequence[float], index: Value, dtype: str) -> Value:
        """AVX-512 only. The table fills two registers, and the low bits of `index` choose from it."""
        entries = [self.const(entry, dtype) for entry in table]
        low, high = (self.shuffle(entries, range(at, at + len(table) // 2)) for at in (0, len(table) // 2))
        name = f"x86.avx512.vpermi2var.{_PACKED[dtype]}.512"
        return self._by_registers(lambda part: self.intrinsic(name, low, part, high), index)

    def pick(self, table: Sequence[int], index: Value) -> Value:
        """AVX2 only. The table fills one register, and the low bits of the 32 in `index` choose from it."""
        entries = self.shuffle([self.const(entry, "int32") for entry in table], range(len(table)))
        return self._by_registers(lambda part: self.intrinsic("x86.avx2.permd", entries, part), index).to(index.dtype)

    def permute(self, value: Value, source: Value) -> Value:
        """AVX-512 only. A shuffle of one register of float32, by lanes that are chosen at run time."""
        return self.intrinsic("x86.avx512.permvar.sf.512", value, source).held()

    def scale(self, value: Value, exponent: Value) -> Value:
        """AVX-512 only. `value` times 2 ** floor(exponent), rounded once."""
        name, lanes = f"x86.avx512.mask.scalef.{_PACKED[value.dtype]}.512", 64 // dtypes.itemsize(value.dtype)
        every_lane, usual_rounding = self.const(-1, f"int{lanes}"), self.const(4, "int32")
        return self._by_registers(
            lambda a, b: self.intrinsic(name, a, b, a, every_lane, usual_rounding), value, exponent
        )

    def _by_registers(self, function: Callable[..., Value], *args: Value) -> Value:
        """Applies a function of whole registers to values of any width."""
        width, lanes = args[0].lanes, self.target.vector_bytes // dtypes.itemsize(args[0].dtype)
        runs = ([(at + lane) % width for lane in range(lanes)] for at in range(0, width, lanes))
        held = [arg.held() for arg in args]
        pieces = ([self.shuffle([arg], run) for arg in held] for run in runs)
        return self.shuffle([function(*piece).held() for piece in pieces], range(width))

    def opaque(self, value: Value) -> Value:
        """The same floats, or word. LLVM does not see how it was made, and so cannot make it another way."""
        if value.is_float:
            return self.intrinsic("arithmetic.fence", value).held()
        return self.call("opaque", "int64", value).held() if (value.dtype, value.lanes) == ("int64", 1) else value

    def pin(self, *values: Value) -> None:
        """Has values computed here. LLVM would wait until they are needed, and keep all their operands until then."""
        for value in (value for value in values if value.is_float):
            self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.fake.use", value.expr)))

    def prefetch(self, address: Value) -> None:
        flags = (self.const(flag, "int32").expr for flag in (0, 3, 1))  # For reading, into the first level, data.
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", self.pointer(address).expr, *flags)))

    def copy(self, target: Value, source: Value, size: Value | int) -> None:
        self.run(self.call("memcpy", "handle", self.pointer(target), self.pointer(source), self.operand(size)))

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """Lanes chosen from `vectors` laid end to end."""
        first = vectors[0]
        if len(vectors) == 1 and (first.lanes == 1 or first.known is not None):
            return first.spread(len(picks)) if first.known is None else self.const(first.known, first.dtype, len(picks))
        if first.dtype == "bool":
            return self.shuffle([self.select(vector, self.const(-1, "int32"), 0) for vector in vectors], picks) < 0
        indices = [self.const(pick, "int32").expr for pick in picks]
        enough = [vector.expr for vector in vectors] * -(
            -len(picks) // (first.lanes * len(vectors))
        )  # For TVM's check.
        return Value(self, nodes.Shuffle(enough, indices), first.dtype, len(picks)).held()

    def exchange(self, first: Value, second: Value, half: int) -> tuple[Value, Value]:
        """One step of a transpose: the odd runs of `half` lanes in `first` swap with the even ones in `second`."""
        pair, side = (first, second), first.lanes
        low = self.shuffle(pair, [side + j - half if j & half else j for j in range(side)])
        return low, self.shuffle(pair, [side + j if j & half else j + half for j in range(side)])

    def transposed(self, vectors: Sequence[Value]) -> list[Value]:
        """Each square of the vectors."""
        turned = [*vectors]
        for half in doublings(len(turned)):
            for k in (k for k in range(len(turned)) if not k & half):
                turned[k], turned[k + half] = self.exchange(turned[k], turned[k + half], half)
        return turned

    def columns(self, pieces: Sequence[Value]) -> list[Value]:
        """For each position of the pieces, a vector with a lane from each. Joining them first saves exchanges."""
        side = pieces[0].lanes
        return self.transposed([self.shuffle(pieces[k::side], range(len(pieces))) for k in range(side)])

    def pieces(self, columns: Sequence[Value], width: int) -> list[Value]:
        """The inverse of `columns`."""
        vectors, side = self.transposed([column.spread(width) for column in columns]), len(columns)
        vectors = [*map(self.opaque, vectors)]  # Or the last exchange is done twice, at half the width.
        return [self.shuffle([vector], range(at, at + side)) for at in range(0, width, side) for vector in vectors]

    def ramp(self, start: Value, lanes: int) -> Value:
        if lanes == 1:
            return start
        return Value(self, nodes.Ramp(start.expr, self.const(1, start.dtype).expr, lanes), start.dtype, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        if count.known is not None and self.target.masks_are_free:  # LLVM would add a slow `vexpand` to a load.
            count = self.opaque(count)
        return (self.ramp(self.const(0, "int32"), lanes) < count.to("int32")).held("mask")

    def any(self, flags: Value) -> Value:
        if flags.lanes == 1:
            return flags
        return Value(self, tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", flags.expr), "bool")

    def each_lane(self, function: Callable[..., Value], *args: Value) -> Value:
        """Applies a scalar function that keeps the type of its first operand."""
        lanes = args[0].lanes
        if lanes == 1:
            return function(*args)
        slots = [self.stack(arg.dtype, lanes) for arg in args]
        for slot, arg in zip(slots, args, strict=True):
            slot.store(0, arg)
        with self.loop(lanes, "lane") as lane:
            slots[0].store(lane, function(*(slot.load(lane) for slot in slots)))
        return slots[0].load(0, lanes)

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """`when`, for a body whose values must not take registers from the code around it."""
        expected = self.const(False, "bool"), self.const(1 - 1e-8, "float64")
        with self.when(self.intrinsic("expect.with.probability", condition, *expected)):
            yield

    @contextmanager
    def unless_known(self, condition: Value) -> Iterator[None]:
        """`when`, with no branch around a condition that is known to hold."""
        if condition.known:
            yield
        else:
            with self.when(condition):
                yield


@dataclass(frozen=True)
class Memory:
    """Elements by offset. Where `count` is given, only that many leading lanes are touched."""

    machine: Machine
    buffer: Any
    dtype: str

    def _index(self, offset: Value | int, lanes: int) -> Any:
        return self.machine.ramp(self.machine.operand(offset), lanes).expr

    def address(self, offset: Value | int) -> Value:
        element = tirx.BufferLoad(self.buffer, [self._index(offset, 1)])
        return Value(self.machine, tirx.reinterpret("uint64", tirx.address_of(element)), "uint64").to("int64")

    def load(self, offset: Value | int, lanes: int = 1, count: Value | None = None) -> Value:
        machine = self.machine
        if count is None or lanes == 1:
            return Value(machine, tirx.BufferLoad(self.buffer, [self._index(offset, lanes)]), self.dtype, lanes).held()
        if machine.target.masks_loads_of(dtypes.itemsize(self.dtype)):
            mask = machine.first_lanes(count, lanes)
            load = tirx.op.masked_load(tvm_type(self.dtype, lanes), self.buffer, self._index(offset, lanes), mask.expr)
            return machine.select(mask, Value(machine, load, self.dtype, lanes), 0).held()
        return self._load_pieces(machine.operand(offset).held(), lanes, count)

    def store(self, offset: Value | int, value: Value, count: Value | None = None, in_place: bool = False) -> None:
        """`in_place` says that what follows is read next. That would wait for a masked store which spans it."""
        machine, index, value = self.machine, self._index(offset, value.lanes), value.to(self.dtype)
        if count is None or value.lanes == 1:
            machine.emit(tirx.BufferStore(self.buffer, value.expr, [index]))
        elif machine.target.masks_are_free and not in_place:
            mask = machine.first_lanes(count, value.lanes)
            machine.emit(tirx.Evaluate(tirx.op.masked_store(self.buffer, value.expr, index, mask.expr)))
        else:
            self._store_pieces(machine.operand(offset).held(), value.held(), count)

    def peek(self, offset: Value | int) -> Value:
        """An atomic load of a word."""
        return self.machine.call("atomic_load", "int64", self.address(offset)).held()

    def add(self, offset: Value | int, amount: Value | int) -> Value:
        """An atomic addition to a word. Gives what it held before."""
        return self.machine.call("atomic_add", "int64", self.address(offset), self.machine.operand(amount)).held()

    def _load_pieces(self, offset: Value, lanes: int, count: Value) -> Value:
        """A piece for each bit of `count`, joined in registers. Reading back the stores of parts would stall."""
        machine, zero = self.machine, self.machine.const(0, self.dtype)
        later = zero
        for width in doublings(lanes):
            joined = machine.variable(machine.shuffle([later, zero.spread(width)], range(2 * width)), "joined")
            with machine.when((count & width) > 0):
                joined.set(machine.shuffle([self.load(offset + (count & -2 * width), width), later], range(2 * width)))
            later = joined.get()
        whole = machine.variable(later, "whole")
        with machine.when(count >= lanes):
            whole.set(self.load(offset, lanes))
        return whole.get()

    def _store_pieces(self, offset: Value, value: Value, count: Value) -> None:
        machine = self.machine
        with machine.when(count >= value.lanes):
            self.store(offset, value)
        for width in reversed([*doublings(value.lanes)]):
            first = machine.shuffle([value], range(width))
            rest = machine.variable(first, "rest")
            with machine.when((count & width) > 0):
                self.store(offset + (count & -2 * width), first)
                rest.set(machine.shuffle([value], range(width, 2 * width)))
            value = rest.get()

    def gather(self, offset: Value, stride: Value, lanes: int, count: Value | None) -> Value:
        if count is None:
            return self.machine.shuffle([self.load(offset + stride * lane) for lane in range(lanes)], range(lanes))
        spare = self.machine.stack(self.dtype, lanes)
        spare.store(0, self.machine.const(0, self.dtype, lanes))
        with self.machine.loop(count, "lane") as lane:
            spare.store(lane, self.load(offset + lane * stride))
        return spare.load(0, lanes)

    def scatter(self, offset: Value, stride: Value, value: Value, count: Value | None) -> None:
        spare = self.machine.stack(self.dtype, value.lanes)
        spare.store(0, value)
        with self.machine.loop(value.lanes if count is None else count, "lane") as lane:
            self.store(offset + lane * stride, spare.load(lane))

    def stream(self, offset: Value, value: Value) -> None:
        """Stores past the cache. The address and the value's size must be multiples of `STREAM_BYTES`."""
        machine, value = self.machine, value.to(self.dtype)
        count = value.lanes * dtypes.itemsize(self.dtype) // 4
        cast = tirx.call_intrin(tvm_type("int32", count), "tirx.reinterpret", value.expr)
        words, address = Value(machine, cast, "int32", count).held(), self.address(offset).held()
        for at in range(0, count, 4):
            machine.run(machine.call("stream", "void", address + 4 * at, machine.shuffle([words], range(at, at + 4))))


@dataclass(frozen=True)
class VectorLanes:
    """The lanes of a vector, for `codegen.lanes`. Where it holds several `rows`, each has `width` of them."""

    machine: Machine
    width: int
    rows: int = 1

    @property
    def total(self) -> int:
        return self.width * self.rows

    def take(self, value: Value, source: LaneFunction) -> Value:
        if value.lanes == 1:
            return value
        return self.machine.shuffle([value], [(at & -self.width) + source(at % self.width) for at in range(self.total)])

    def choose(self, test: LaneFunction, if_set: Value, if_zero: Value) -> Value:
        machine, sides = self.machine, self.machine.alike(if_set, if_zero, lanes=self.total)
        pattern, register = [bool(test(at % self.width)) for at in range(self.total)], self._register(sides[0])
        repeats = register > 1 and pattern == pattern[:register] * (self.total // register)
        if machine.target.masks_are_free and sides[0].is_float and repeats:
            # LLVM folds a mask into the instruction before it, but only one that it does not know.
            zero = (machine.arguments >> 62).to("int32")
            return self._select(test(self._numbers(register)) > zero, sides)
        # LLVM would fill the lanes that are not chosen with any bits at hand, and arithmetic on subnormals is slow.
        sides = [machine.opaque(sides[0]), sides[1]]
        return machine.shuffle(sides, [at if chosen else at + self.total for at, chosen in enumerate(pattern)])

    def first(self, count: Value, value: Value, otherwise: Value) -> Value:
        """`value` in the first `count` lanes of each row."""
        sides = self.machine.alike(value, otherwise, lanes=self.total)
        return self._select(self._numbers(max(self._register(value), self.width)) < count.to("int32"), sides)

    def _register(self, value: Value) -> int:
        return min(self.machine.target.vector_bytes // max(dtypes.itemsize(value.dtype), 4), self.total)

    def _numbers(self, lanes: int) -> Value:
        return self.machine.ramp(self.machine.const(0, "int32"), lanes) & self.width - 1

    def _select(self, flags: Value, sides: Sequence[Value]) -> Value:
        """By flags that repeat, and so need one mask register."""
        shuffle, runs = self.machine.shuffle, (range(at, at + flags.lanes) for at in range(0, self.total, flags.lanes))
        pieces = [self.machine.select(flags, *(shuffle([side], run) for side in sides)) for run in runs]
        return shuffle(pieces, range(self.total))


def assemble(functions: Sequence[Any], target: Target) -> tuple[bytes, str]:
    """The object file and its LLVM IR. No TVM pass runs, since its simplifier is unsound for floats."""
    options: dict[str, object] = {"kind": "llvm"}
    if target.arch.startswith("x86"):
        options["mcpu"] = target.arch
    if not target.device:
        machine = "x86_64" if target.arch.startswith("x86") else target.arch
        options["mtriple"] = f"{machine}-{'apple-darwin' if sys.platform == 'darwin' else 'linux-gnu'}"
    llvm = tvm.target.Target(options)
    named = {str(function.attrs["global_symbol"]): function.with_attr("target", llvm) for function in functions}
    module = tvm.get_global_func("target.build.llvm")(tvm.IRModule(named), llvm)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.o"
        module.write_to_file(str(path), "o")
        lines = module.inspect_source("ll").splitlines()
        return path.read_bytes(), "\n".join(line for line in lines if "#dbg_" not in line and " = !DI" not in line)
