"""Computes IR nodes at a thread's points in a tile, each once and only when it is asked for.

A value is emitted where it is first wanted, so never ask for a new one inside a branch.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache, reduce

from scanfold.codegen.builder import Value
from scanfold.codegen.cuda.blocks import Block
from scanfold.codegen.cuda.memory import Transfer
from scanfold.codegen.cuda.places import WORTH_A_BRANCH, Place, Window
from scanfold.codegen.cuda.teams import Team, select_state
from scanfold.codegen.expressions import State as Fields
from scanfold.dsl import ir
from scanfold.dsl.ir import Array, Const, Fold, Index, Input, Map, Merge, Node, Operand, Size, State, Store, is_map
from scanfold.dsl.programs import parts
from scanfold.schedules import algebra
from scanfold.schedules.cuda_staging import nodes_of
from scanfold.schedules.cuda_tilings import Layout, Point
from scanfold.schedules.launches import Launch

Source = Callable[[Point], Value]
_FAR = 1 << 62  # Beyond any position.
_SYMMETRIC = ("add", "mul", "maximum", "minimum", "fmax", "fmin", "and", "or", "xor")


def _evaluate(
    block: Block,
    root: Node,
    values: dict[tuple[Node, Point], Value],
    point_of: Callable[[Node], Point],
    leaf: Callable[[Node, Point], Value | None],
) -> Value:
    keys: dict[Node, tuple[Node, Point]] = {}

    def is_given(node: Node) -> bool:
        key = keys[node] = node, point_of(node)
        if key not in values and (value := leaf(*key)) is not None:
            values[key] = value
        return key in values

    for node in ir.walk([root], is_given):
        if isinstance(node, Const):
            values[keys[node]] = block.builder.const(node.value, node.dtype)
        elif keys[node] not in values:
            assert isinstance(node, Map), node
            value = block.arithmetic.apply(node.primitive, [values[keys[arg]] for arg in node.args], node.dtype)
            values[keys[node]] = value.held(f"{node.primitive}_value")
    return values[keys[root]]


def outlet(block: Block, layout: Layout, stores: Sequence[Store]) -> Transfer:
    """The registers for the stores of one array. Vectors would overwrite a part that these leave out."""
    return Transfer(block, layout, stores[0].array, len(stores) == len(parts(stores[0].array.dtype)))


class Tile:
    """`sources` give the nodes that are not maps of arrays: scans' states, and what is in shared memory.

    A tile made `within` another knows what that knows.
    """

    def __init__(
        self, block: Block, launch: Launch, layout: Layout, windows: Mapping[str, Window], within: "Tile | None" = None
    ) -> None:
        self.block, self.launch, self.layout, self.place = block, launch, layout, Place(block, layout, windows)
        self.values: dict[tuple[Node, Point], Value] = dict(within.values) if within else {}
        self.sources: dict[Node, Source] = dict(within.sources) if within else {}
        self.transfers: dict[Array, Transfer] = dict(within.transfers) if within else {}
        self.vectors: dict[tuple[Node, int], list[Value]] = {}  # Those read from shared memory, by their offsets.
        self.forgetful: list[Callable[[], None]] = []  # Each drops what its owner keeps of a parked tile.
        self._bounds: dict[tuple[Node, Point], Value] = {}

    def inside(self, windows: Mapping[str, Window]) -> "Tile":
        """The tile with these windows in place of its own."""
        return Tile(self.block, self.launch, self.layout, {**self.place.windows, **windows}, self)

    def value(self, node: Node, point: Point) -> Value:
        restricted = cache(lambda axes: self.layout.restricted(point, axes))
        return _evaluate(self.block, node, self.values, lambda node: restricted(node.axes), self._leaf)

    def arrays(self, roots: Iterable[Node], stop: Collection[Node] = ()) -> list[Array]:
        """Those that these nodes read."""
        inputs = (node for node in nodes_of(roots, self.launch, stop) if isinstance(node, Input))
        return list(dict.fromkeys(node.array for node in inputs if node.array.role != "scalar"))

    def load(self, arrays: Iterable[Array]) -> None:
        """Starts all these loads before any is waited for."""
        for array in arrays:
            if array not in self.transfers:
                self.transfers[array] = Transfer(self.block, self.layout, array).load(self.place)

    def hoist(self, roots: Iterable[Node], stop: Collection[Node] = ()) -> None:
        """Computes now what is the same all along the sweep."""
        sweep = self.launch.sweep
        for node in ir.walk(roots, lambda node: sweep not in node.axes or node in stop):
            if sweep not in node.axes and node not in stop:
                for point in self.layout.points(node.axes):
                    self.value(node, point)

    def forget_cheap_values(self) -> None:
        """What is needed again is then read from shared memory again, and does not take up registers meanwhile."""
        self.vectors.clear()
        for node, point in list(self.values):
            cheap = is_map(node, "add", "sub", "mul", "neg") or (node in self.sources and not isinstance(node, State))
            if cheap and self.launch.sweep in node.axes:
                del self.values[node, point]

    def forget(self) -> None:
        """All that lies along the sweep is computed again when it is next wanted. That is for a parked tile."""
        for key in [key for key in self.values if self.launch.sweep in key[0].axes]:
            del self.values[key]
        for drop in (self.place.forget, *self.forgetful):
            drop()

    def store(self, stores: Sequence[Store], wanted: Value, adding: Value | None = None) -> None:
        """Writes the parts of one array, from one of the threads that have each value. It adds where `adding`."""
        array = stores[0].array
        points = self.layout.points(array.axes)
        values = {(point, store.part): self.value(store.value, point) for point in points for store in stores}
        wanted = (wanted & self.block.is_first_of(~self.layout.bits(array.axes))).held("writes")
        if adding is not None:
            old = Transfer(self.block, self.layout, array).load(self.place, wanted & adding)
            values = {
                key: self.block.arithmetic.apply("add", [old.value(*key), new], new.dtype)
                for key, new in values.items()
            }
        transfer = outlet(self.block, self.layout, stores)
        transfer.put(values)
        transfer.store(self.place, wanted, [store.part for store in stores])

    def _leaf(self, node: Node, point: Point) -> Value | None:
        if node in self.sources:
            return self.sources[node](point)
        match node:
            case Input(array, part) if array.role == "scalar":
                return self.block.scalar(array, part)
            case Input(array, part):
                self.load([array])
                return self.transfers[array].value(point, part)
            case Index(axis):
                return self.place.position(axis, point).held("index")
            case Size(axis):
                return self.block.size(axis)
            case Map("lt" | "le" | "eq" | "ne", args) if args.count(Index(self.launch.sweep)) == 1:
                return self._compare_with_index(node, point)
            case State(fold):
                assert fold.axis != self.launch.sweep, "no pass has advanced this fold"
                self._reduce_across(fold, point)
                return self.values[node, point]
        return None

    def _compare_with_index(self, node: Map, point: Point) -> Value | None:
        """With a bound that is the same along the sweep, each test is of 32 bits, and with a constant."""
        sweep, at = self.launch.sweep, node.args.index(Index(self.launch.sweep))
        if sweep in node.args[1 - at].axes:
            return None
        sides = [self.block.builder.int(self.place.offset(sweep, point)), self.distance(node.args[1 - at], point)]
        return self.block.arithmetic.apply(node.primitive, sides[::-1] if at else sides, "bool").held("compared")

    def distance(self, bound: Node, point: Point) -> Value:
        """From the thread's first position to that one, as far as it matters: from -1 to the tile's extent."""
        sweep = self.launch.sweep
        key = bound, self.layout.restricted(point, bound.axes)
        if key not in self._bounds:
            first = self.place.position(sweep, self.layout.moved(point, sweep, 0))
            distance = self.value(bound, point).max(-_FAR).min(_FAR) - first
            self._bounds[key] = distance.max(-1).min(self.layout[sweep].extent).to("int32").held("bound")
        return self._bounds[key]

    def _reduce_across(self, fold: Fold, point: Point) -> None:
        """A reduction over an inner axis, or over a group's rows. Barriers serve a whole tile at once."""
        team, sweep = Team(self.block, self.layout[fold.axis]), self.launch.sweep
        item = None if team.spread.warps > 1 else self.layout.index(point, sweep)
        slots = Slots(self, fold, fold.merge.closure(self.launch.used_fields(fold)), item)
        state = team.reduce(slots.merge, slots.own_total(), slots.symmetric)
        for slot, value in slots.from_initial(state).items():
            field, at = slots.places[slot]
            self.values[State(fold, field, "final"), at] = value


@lru_cache(maxsize=256)
def _formulas(merge: Merge) -> tuple[tuple[Node, ...], dict[Node, frozenset[int]]]:
    """A merge's results with the fewest exps, and the fields that each of their nodes reads."""
    results, fields = algebra.with_one_exp(merge.results), dict[Node, frozenset[int]]()
    for node in ir.walk(results):
        own = [node.field] if isinstance(node, Operand) else []
        fields[node] = frozenset(own).union(*(fields[arg] for arg in node.args))
    return results, fields


class Slots:
    """A fold's state in a thread: one slot for each of `fields` at each of that field's points.

    With `item`, only the points at that position of the sweep.
    """

    def __init__(self, tile: Tile, fold: Fold, fields: Iterable[int], item: int | None = None) -> None:
        self.tile, self.fold, self.block, layout = tile, fold, tile.block, tile.layout
        self._axes = {field: fold.field_axes(field) - {fold.axis} for field in range(len(fold.elements))}
        sweep = tile.launch.sweep
        places = [
            (field, point)
            for field in fields
            for point in layout.points(self._axes[field])
            if item is None or sweep not in self._axes[field] or layout.index(point, sweep) == item
        ]
        self.places = dict(enumerate(places, self.block.slots))
        self.block.slots += len(places)
        self._slots = {place: slot for slot, place in self.places.items()}
        self._results, below = _formulas(fold.merge)
        self._node_axes = {node: frozenset().union(*(self._axes[f] for f in below[node])) for node in below}
        self._masked: dict[tuple[int, int], Value] = {}
        self._drifting = algebra.accumulating(fold.merge)
        self.symmetric = all(
            is_map(result, *_SYMMETRIC) and set(result.args) == {left, right}
            for result, left, right in zip(fold.merge.results, fold.merge.left, fold.merge.right, strict=True)
        )

    def slot(self, field: int, point: Point) -> int:
        return self._slots[field, self.tile.layout.restricted(point, self._axes[field])]

    def only(self, state: Fields, fields: Collection[int]) -> Fields:
        return {slot: value for slot, value in state.items() if self.places[slot][0] in fields}

    def of(self, nodes: Sequence[Node], index: int = 0, tile: Tile | None = None) -> Fields:
        """The values of a node for each field, at one of the thread's positions along the fold's axis."""
        tile = tile or self.tile
        points = (
            (slot, field, tile.layout.moved(at, self.fold.axis, index)) for slot, (field, at) in self.places.items()
        )
        return {slot: tile.value(nodes[field], point) for slot, field, point in points}

    def exists(self, index: int, tile: Tile | None = None) -> Value:
        tile, axis = tile or self.tile, self.fold.axis
        return tile.place.exists([axis], tile.layout.moved(tile.layout.points([])[0], axis, index))

    def element(self, index: int, tile: Tile | None = None) -> Fields:
        """The identity where there is no such position."""
        state, exists = self.of(self.fold.elements, index, tile), self.exists(index, tile)
        masked = {slot: self._masked[slot, index] for slot in state if (slot, index) in self._masked}
        rest = {slot: value for slot, value in self.identity().items() if slot not in masked}
        return state if exists.known else {**state, **masked, **select_state(exists, state, rest)}

    def patch(self, tile: Tile) -> None:
        """Sets the elements that do not exist to the identity, where they lie, in a branch that whole threads skip.

        That spares `element` a test and a selection for each. No one else cares what such an element is.
        """
        builder, axis, identity = self.block.builder, self.fold.axis, self.identity()
        count, patches = tile.layout[axis].count, []
        whole = self.exists(0, tile) & self.exists(count - 1, tile)
        for slot, (field, at) in self.places.items() if whole.known is None and count >= WORTH_A_BRANCH else ():
            node = self.fold.elements[field]
            if axis in node.axes and self.fold.elements.count(node) == 1:
                points = (tile.layout.moved(at, axis, index) for index in range(count))
                patches += [((node, tile.layout.restricted(p, node.axes)), i, slot) for i, p in enumerate(points)]
        variables = {key: builder.variable(tile.value(*key), "element") for key, _, _ in patches}
        with builder.when(~whole) if patches else nullcontext():
            for key, index, slot in {patch[0]: patch for patch in patches}.values():
                variables[key].set(builder.select(self.exists(index, tile), variables[key].value, identity[slot]))
        for key, index, slot in patches:
            tile.values[key] = self._masked[slot, index] = variables[key].value

    def identity(self) -> Fields:
        constants = (self.fold.merge.identity[field] for field, _ in self.places.values())
        values = self.block.arithmetic.evaluate(constants, {}, lambda _: None)
        return dict(zip(self.places, values, strict=True))

    def own_total(self) -> Fields:
        return reduce(self.merge, map(self.element, range(self.tile.layout[self.fold.axis].count)))

    def from_initial(self, state: Fields) -> Fields:
        plain = self.fold.initial == self.fold.merge.identity
        return state if plain else self.merge(self.of(self.fold.initial), state)

    def widened(self, state: Fields) -> Fields:
        """With float64 for the fields whose rounding errors add up."""
        drifts = self._drifting
        return {slot: v.to("float64") if self.places[slot][0] in drifts else v for slot, v in state.items()}

    def narrowed(self, state: Fields) -> Fields:
        types = {slot: self.fold.merge.identity[self.places[slot][0]].dtype for slot in state}
        return {
            s: value if value.dtype == types[s] else value.to(types[s]).held("narrow") for s, value in state.items()
        }

    def merge(self, left: Fields, right: Fields) -> Fields:
        """The slots of this fold that `left` has, in its precision."""
        values: dict[tuple[Node, Point], Value] = {}
        sides, layout = {"left": left, "right": right}, self.tile.layout

        def operand(node: Node, point: Point) -> Value | None:
            return sides[node.side][self._slots[node.field, point]] if isinstance(node, Operand) else None

        def merged(field: int, point: Point) -> Value:
            root = self._results[field]
            return _evaluate(self.block, root, values, lambda n: layout.restricted(point, self._node_axes[n]), operand)

        return {slot: merged(*self.places[slot]).to(left[slot].dtype) for slot in left if slot in self.places}
