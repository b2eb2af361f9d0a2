"""The native half of `runtime.gates`: it checks a call's arrays, allocates its results and runs it.

It reads a NumPy array by NumPy's ABI, and a tensor through the functions in its table.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from scanfold.codegen.builder import Value
from scanfold.codegen.cpu.artifacts import MOST_SLOTS, Gate, Holder, Pair, Pool, Reader, Slot, Table, array_place
from scanfold.codegen.cpu.machine import Machine, Memory
from scanfold.schedules.targets import Target

# Words of a Python object, from the end of its header.
_TYPE, _DATA, _RANK, _SHAPE, _STRIDES, _DTYPE, _FLAGS = -1, 0, 1, 2, 3, 5, 6
_WRITEABLE = 0x400


class Entry:
    """`enter(id(items))` returns whether it has run the call. The last item is a gate."""

    def __init__(self, target: Target) -> None:
        machine = self.machine = Machine(target)
        self.items = machine.words.load(1)
        gate = self._call("PyList_GetItem", self.items, self._call("PyList_Size", self.items) - 1)
        self.table = self._words(self._call("PyLong_AsVoidPtr", self._call("PyTuple_GetItem", gate, 0)))
        self.passed = machine.stack("int64", array_place(MOST_SLOTS))
        self.fits = machine.variable(machine.const(True, "bool"), "fits")

    def emit(self) -> Any:
        machine, table = self.machine, self.table
        pool = self._words(self._words(table.load(Gate.STEPS)).load(Table.POOL))
        self._require((pool.peek(Pool.THREADS) >= table.load(Gate.THREADS)) & pool.peek(Pool.EXITING).equals(0))
        with self._slots(Slot.FRESH, 0) as (number, slot, item):
            self._check(slot, item)
            self._pass(number, slot, item)
            with self._holding(slot, Holder.TENSOR):
                self._require(self.passed.load(array_place(number)).to("bool"))  # Or it is empty, or has been freed.
        with machine.when(self.fits.value), machine.loop(table.load(Gate.PAIRS), "pair") as number:
            pair = self._words(table.address(table.load(Gate.FIRST_PAIR) + number * len(Pair)))
            first, second = (self.passed.load(array_place(pair.load(word))) for word in (Pair.FIRST, Pair.SECOND))
            self._require((second - first <= pair.load(Pair.LOW)) | (second - first >= pair.load(Pair.HIGH)))
        with self._slots(Slot.FRESH) as (number, slot, allocator):
            pool.add(Pool.EXPOSED, 1)
            result = self._call("PyObject_CallNoArgs", allocator)
            pool.add(Pool.EXPOSED, -1)
            with machine.when(result.equals(0)):
                machine.fail("EnvErrorAlreadySet", "")  # tvm-ffi then lets Python's own exception through.
            self._call("PyList_SetItem", self.items, number, result)
            self._pass(number, slot, result)
        with machine.when(self.fits.value):
            self._run()
        with self._slots(Slot.WRITTEN) as (_, slot, item), self._holding(slot, Holder.TENSOR):
            # Autograd must learn of it. A tensor for inference has no counter, and bumping that would throw.
            handle = self._handle(item)
            with machine.when(self._words(self._torch(Reader.VERSION_COUNTER, handle)).load(0).to("bool")):
                self._torch(Reader.BUMP_VERSION, handle)
        machine.give(self.fits.value)
        return machine.function("enter")

    def _run(self) -> None:
        machine, table = self.machine, self.table
        self.passed.store(array_place(-2), table.load(Gate.STEPS))
        self.passed.store(array_place(-1), machine.const(0, "int64"))
        nothing, passed = machine.pointer(machine.const(0, "int64")), machine.pointer(self.passed.address(0))
        failed = machine.call("__tvm_ffi_run", "int32", nothing, passed, machine.const(0, "int32"), nothing)
        self._require(failed.held().equals(0))  # It has then changed no input, and the thunk meets the same error.

    @contextmanager
    def _slots(self, flag: Slot, value: int = 1) -> Iterator[tuple[Value, Memory, Value]]:
        """Those with that flag, each with its number and its item, for as long as the call fits."""
        machine = self.machine
        position = machine.variable(self.table.address(Gate.FIRST_SLOT), "position")
        with machine.loop(self.table.load(Gate.SLOTS), "slot") as number:
            slot = self._words(position.get())
            position.set(slot.address(Slot.AXES + 2 * slot.load(Slot.RANK)))
            with machine.when(self.fits.value & slot.load(flag).equals(value)):
                yield number, slot, self._call("PyList_GetItem", self.items, number)

    def _holding(self, slot: Memory, holder: Holder) -> AbstractContextManager[None]:
        return self.machine.when(self.fits.value & slot.load(Slot.HOLDER).equals(holder))

    def _check(self, slot: Memory, item: Value) -> None:
        fields = self._words(item + object.__basicsize__)
        self._require(fields.load(_TYPE).equals(slot.load(Slot.TYPE)))
        with self._holding(slot, Holder.NUMPY):
            self._check_array(slot, fields)
        with self._holding(slot, Holder.TENSOR):
            self._check_tensor(slot, item)

    def _pass(self, number: Value, slot: Memory, item: Value) -> None:
        readers: dict[Holder, Callable[[], Value]] = {
            Holder.FLOAT: lambda: self.machine.call("PyFloat_AsDouble", "float64", item).bits_as("int64"),
            Holder.INT: lambda: self._call("PyLong_AsLongLong", item),
            Holder.NUMPY: lambda: self._words(item + object.__basicsize__).load(_DATA),
            Holder.TENSOR: lambda: self._ask(Reader.DATA_PTR, item),
        }
        for holder, read in readers.items():
            with self._holding(slot, holder):
                self.passed.store(array_place(number), read())

    def _check_array(self, slot: Memory, fields: Memory) -> None:
        rank, flags = (self.machine.memory(fields.address(at), "int32", "field").load(0) for at in (_RANK, _FLAGS))
        self._require(fields.load(_DTYPE).equals(slot.load(Slot.DTYPE)))
        self._require((flags & _WRITEABLE).to("bool") | slot.load(Slot.WRITTEN).equals(0))
        self._require((fields.load(_DATA) & slot.load(Slot.MISALIGNED)).equals(0))
        self._check_axes(slot, rank.to("int64"), fields.load(_SHAPE), fields.load(_STRIDES))

    def _check_tensor(self, slot: Memory, item: Value) -> None:
        """The dispatch keys come first. They tell the device, the layout, and whether it is more than plain data."""
        inner = self._words(self._handle(item)).load(0)
        self._require(self._words(inner + self._reader(Reader.KEYS)).load(0).equals(slot.load(Slot.KEYS)))
        self._require((self._torch(Reader.REQUIRES_GRAD, inner) & 1).equals(slot.load(Slot.REQUIRES_GRAD)))
        self._require(self._ask(Reader.DTYPE, item, "int32").equals(slot.load(Slot.DTYPE)))
        self._check_axes(slot, *(self._ask(word, item) for word in (Reader.DIM, Reader.SIZES, Reader.STRIDES)))

    def _check_axes(self, slot: Memory, rank: Value, shape: Value, strides: Value) -> None:
        self._require(rank.equals(slot.load(Slot.RANK)))
        with self.machine.when(self.fits.value), self.machine.loop(rank, "axis") as axis:
            for at, found in enumerate((shape, strides)):
                self._require(self._words(found).load(axis).equals(slot.load(Slot.AXES + 2 * axis + at)))

    def _reader(self, word: Reader) -> Value:
        return self._words(self.table.load(Gate.READER)).load(word)

    def _handle(self, tensor: Value) -> Value:
        return (tensor + self._reader(Reader.HANDLE)).held("handle")

    def _torch(self, function: Reader, first: Value, second: Value | int = 0) -> Value:
        return self._call("call_at", self._reader(function), first, second)

    def _ask(self, function: Reader, tensor: Value, dtype: str = "int64") -> Value:
        machine, answer = self.machine, self.machine.stack(dtype, 1)
        answer.store(0, machine.const(0, dtype))
        with machine.when(self.fits.value):
            self._require(self._torch(function, self._handle(tensor), answer.address(0)).to("int32").equals(0))
        return answer.load(0)

    def _require(self, condition: Value) -> None:
        self.fits.set(self.fits.value & condition)

    def _words(self, address: Value) -> Memory:
        return self.machine.memory(address, "int64", "words")

    def _call(self, function: str, *args: Value | int) -> Value:
        return self.machine.call(function, "int64", *map(self.machine.operand, args)).held()
