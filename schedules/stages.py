"""Cuts a launch into stages: loop nests over what is on chip, joined by small buffers.

On chip are a block of rows, a tile of the sweep, and the inner axes. Each stage puts one of its axes across the
vector lanes, and a value that the next stage wants across another is transposed between them. A value is computed
in a stage with exactly its own axes, so nothing is recomputed along an axis that it lacks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from scanfold.dsl import dtypes
from scanfold.dsl.ir import Array, Fold, Index, Input, Map, Node, State, Store, is_map, total, walk
from scanfold.dsl.merges import SELECTIONS
from scanfold.schedules import algebra
from scanfold.schedules.cpu_loans import is_costly, with_loan
from scanfold.schedules.launches import Launch
from scanfold.schedules.passes import passes


@dataclass(frozen=True, eq=False)
class Buffer:
    """On-chip memory, dense in the order of its axes."""

    dtype: str
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Keep:
    node: Node
    buffer: Buffer


@dataclass(frozen=True)
class Write:
    store: Store
    node: Node


@dataclass(frozen=True)
class Scan:
    """Advances a fold in order. `carry` holds each live field's state between tiles."""

    fold: Fold
    carry: dict[int, Buffer]
    elements: dict[int, Node]


@dataclass(frozen=True)
class Reduce:
    """Merges elements, in any order, into `carry`."""

    fold: Fold
    carry: dict[int, Buffer]
    elements: dict[int, Node]


Job = Keep | Write | Scan | Reduce


@dataclass(eq=False)
class Stage:
    """Loops over `domain`, with `serial` innermost and `lane` across the lanes. `sources` are read from buffers."""

    domain: frozenset[str]
    lane: str | None
    serial: str | None
    reverse: bool | None = None
    jobs: list[Job] = field(default_factory=list)
    sources: dict[Node, Buffer] = field(default_factory=dict)
    nodes: dict[Node, None] = field(default_factory=dict)  # What it computes, or loads from arrays.

    @property
    def arrays(self) -> list[Array]:
        """Those that it reads or writes."""
        read = [node.array for node in self.nodes if isinstance(node, Input)]
        return read + [job.store.array for job in self.jobs if isinstance(job, Write)]

    @property
    def scans_across_lanes(self) -> bool:
        return self.lane is not None and self.lane == self.serial and any(isinstance(job, Scan) for job in self.jobs)


@dataclass(frozen=True, eq=False)
class Transpose:
    source: Buffer
    target: Buffer


@dataclass(frozen=True, eq=False)
class Sweep:
    """Runs `body` on each tile, after writing the `saved` carries to its checkpoint and reading the `restored`."""

    reverse: bool
    body: list["Stage | Transpose"]
    saved: tuple[Buffer, ...]
    restored: tuple[tuple[Buffer, Buffer], ...]  # Each with the carry whose checkpoint it is.


@dataclass(frozen=True)
class Pipeline:
    """All the work on one block of rows. `suspect` then says which of them to redo."""

    items: tuple[Stage | Transpose | Sweep, ...]
    suspect: Buffer | None

    @property
    def nests(self) -> list[Stage | Transpose]:
        return [nest for item in self.items for nest in (item.body if isinstance(item, Sweep) else [item])]

    @property
    def buffers(self) -> list[Buffer]:
        found: list[Buffer] = []
        for nest in self.nests:
            if isinstance(nest, Transpose):
                found.append(nest.target)
            else:
                found += [job.buffer for job in nest.jobs if isinstance(job, Keep)]
        return found


@dataclass(frozen=True)
class Staging:
    """
    rows:      the parallel axis that a block runs along.
    lanes:     the axis that scans put across the lanes. With None, all is scalar and every fold runs in order.
    resident:  whether one tile holds the whole sweep, so that later passes reuse what earlier ones computed.
    short:     whether it is too short for a carry to drift.
    lends:     whether a result's memory may hold a value between passes.
    deep:      whether each element makes work along inner axes, so that arithmetic is the bound.
    woven:     arrays that a stage of their own copies to or from a buffer, which has `lanes` as its last axis.
    """

    rows: str | None
    lanes: str | None
    resident: bool
    short: bool
    lends: bool
    deep: bool
    woven: frozenset[Array]


def pipeline(launch: Launch, staging: Staging) -> Pipeline:
    return _Stager(launch, staging).run()


class _Stager:
    def __init__(self, launch: Launch, staging: Staging) -> None:
        self.launch, self.staging, self.turned = launch, staging, frozenset(launch.turned)
        self.rows, self.lanes, self.resident = staging.rows, staging.lanes, staging.resident
        self.inner = frozenset(axis for axis, _ in launch.inner)
        self.order = (*([self.rows] if self.rows else []), *(axis for axis, _ in launch.inner), launch.sweep)
        self.once: list[Stage | Transpose] = []
        self.tile: list[Stage | Transpose] = []
        self.makers: dict[Node, Stage] = {}  # The stage that has each value in its registers, or that finishes it.
        self.kept: dict[Node, list[tuple[Buffer, Stage | Transpose]]] = {}
        self.copies: set[Stage | Transpose] = set()  # Those that bring inputs on chip. They lead their bodies.
        self.weavers: set[Stage] = set()  # They take no other job.
        self.taken: set[Node] = set()  # Cheap values that are stored all the same.
        self.carries: dict[Fold, dict[int, Buffer]] = {}

    def run(self) -> Pipeline:
        launch, items = self.launch, list[Stage | Transpose | Sweep]()
        checkpoints: dict[Fold, dict[int, Buffer]] = {}
        for trip in with_loan(launch, passes(launch)) if self.staging.lends else passes(launch):
            for fold in launch.folds:
                if fold in (*trip.carried, *trip.replayed) and fold not in self.carries:
                    self._fold(fold)
            for store in trip.stores:
                self._write(store)
            saved, restored = list[Buffer](), list[tuple[Buffer, Buffer]]()
            for fold in () if self.resident else trip.checkpointed:
                checkpoints[fold] = self.carries[fold]
                saved += self.carries[fold].values()
            for fold in () if self.resident else trip.replayed:
                restored += zip(self.carries[fold].values(), checkpoints[fold].values(), strict=True)
            items += [*self.once, Sweep(trip.reverse, self.tile, tuple(saved), tuple(restored))]
            self.once, self.tile = [], []
            for fold in trip.finished:
                for index, buffer in self.carries[fold].items():
                    self.kept[State(fold, index, "final")] = [(buffer, Stage(frozenset(), None, None))]
            if not self.resident:
                self.makers = {node: stage for node, stage in self.makers.items() if launch.sweep not in stage.domain}
                self.kept = {node: found for node, found in self.kept.items() if launch.sweep not in node.axes}
                self.carries = {fold: carry for fold, carry in self.carries.items() if launch.sweep not in fold.axes}
        for store in launch.stores:
            if launch.sweep not in store.array.axes:
                self._write(store)
        suspect = None
        if launch.redo:
            suspect = Buffer("bool", (self.rows,) if self.rows else ())
            self._fill(suspect, launch.redo.condition)
        return Pipeline((*items, *self.once), suspect)

    def _chip(self, axes: Iterable[str]) -> frozenset[str]:
        return frozenset(axes).intersection(self.order)

    def _body(self, domain: Iterable[str]) -> list[Stage | Transpose]:
        return self.tile if self.launch.sweep in domain else self.once

    def _buffer(self, dtype: str, domain: Iterable[str], last: str | None) -> Buffer:
        axes = [axis for axis in self.order if axis in domain]
        if last not in axes and self.rows in axes and self.launch.sweep not in axes:
            last = self.rows
        return Buffer(dtype, tuple(sorted(axes, key=lambda axis: axis == last)))

    def _woven_buffer(self, dtype: str, array: Array) -> Buffer:
        """In the array's order, but for the lanes."""
        axes = sorted((axis for axis in array.axes if axis in self.order), key=lambda axis: axis == self.lanes)
        return Buffer(dtype, tuple(axes))

    def _write(self, store: Store) -> None:
        node, domain, unit = store.value, self._chip(store.array.axes), store.array.unit
        if self.launch.sums(store) and self.rows:
            node = total("add", node, [self.rows])
        if store.array in self.staging.woven:
            self._fill(buffer := self._woven_buffer(node.dtype, store.array), node)
            copy = Stage(domain, self.lanes, self.lanes, jobs=[Write(store, node)], sources={node: buffer})
            self._body(domain).append(copy)
            self.weavers.add(copy)
            return
        unit = self.rows if store.array in self.turned else unit
        if unit in domain and (maker := self._sole_maker(node, domain)) and maker.lane != unit:
            self._place([node], domain, lane=maker.lane)  # So that one value is transposed, and not its operands.
            self.taken.add(node)
        stage = self._place([node], domain, lane=unit if unit in domain else None)
        stage.jobs.append(Write(store, node))

    def _sole_maker(self, node: Node, domain: frozenset[str]) -> Stage | None:
        """The stage that makes all the operands over `domain` of a formula that has several."""
        needs = self._needs([node], domain)
        leaves = (part for part in walk([node], needs.__contains__) if part in needs or isinstance(part, Input))
        makers = [self.makers.get(leaf) for leaf in leaves if self._chip(leaf.axes) == domain]
        return makers[0] if len(makers) > 1 and len(set(makers)) == 1 else None

    def _fill(self, buffer: Buffer, node: Node) -> Stage:
        stage = self._place([node], frozenset(buffer.axes), lane=buffer.axes[-1] if buffer.axes else None)
        stage.jobs.append(Keep(node, buffer))
        return stage

    def _in_any_order(self, fold: Fold) -> bool:
        if fold.axis != self.launch.sweep:
            return True
        if self.lanes is None or fold in self.launch.scans or not fold.merge.commutative:
            return False
        if algebra.gains(fold.merge, self.launch.used_fields(fold)):  # Products of many could underflow unseen.
            return False
        return self.lanes == fold.axis or algebra.is_plain(fold.merge, "add", "or", *SELECTIONS)

    def _fold(self, fold: Fold) -> None:
        merge, sweep, unordered = fold.merge, self.launch.sweep, self._in_any_order(fold)
        used = self.launch.used_fields(fold) or (0,)
        tree = unordered or self.lanes == sweep
        live = merge.closure(used, ("left", "right") if unordered else ("left",))
        read = {operand.field for index in live for operand in merge.reads[index] if operand.side == "right"}
        elements = {index: fold.elements[index] for index in (merge.closure(used) if tree else sorted(read))}
        nodes = (*elements.values(), *(fold.initial[index] for index in live))
        domain = self._chip(axis for node in nodes for axis in node.axes) | {fold.axis}
        wide = algebra.accumulating(merge) if fold.axis == sweep and not self.staging.short else frozenset()
        # With inner axes arithmetic is the bound, and what decays does not drift. A part's own product needs the range.
        if self.staging.deep and domain & self.inner and not tree and not self.launch.split:
            wide = frozenset(index for index in wide if not algebra.gains(merge, [index]))
        after = self._needs([fold.initial[index] for index in live], domain - {fold.axis}) if fold.axis != sweep else []
        if unordered:
            stage = self._place(list(elements.values()), domain, over=fold.axis, after=after)
        else:
            lane = self.lanes if self.lanes in domain else None
            stage = self._place(list(elements.values()), domain, lane=lane, over=sweep, reverse=fold.reverse)
        carry = self.carries[fold] = {}
        for index in live:
            dtype = "float64" if index in wide else merge.identity[index].dtype
            carry[index] = self._buffer(dtype, domain - {fold.axis}, stage.lane)
            if fold.axis == sweep:
                start = fold.initial[index]  # A part may start from a state that only float64 can hold.
                exact = self.launch.split and is_map(start, "cast") and start.args[0].dtype == dtype
                self._fill(carry[index], start.args[0] if exact else start)
            else:
                self._fill_before(stage, carry[index], fold.initial[index])
                self.kept[State(fold, index, "final")] = [(carry[index], stage)]
            if not unordered:
                self.makers |= {State(fold, index, "before"): stage, State(fold, index, "after"): stage}
        stage.jobs.append((Reduce if unordered else Scan)(fold, carry, elements))

    def _fill_before(self, stage: Stage, buffer: Buffer, node: Node) -> None:
        lane = buffer.axes[-1] if buffer.axes and self.lanes else None
        fill, body = Stage(frozenset(buffer.axes), lane, lane), self._body(stage.domain)
        body.insert(body.index(stage), fill)
        self._connect(fill, [node], self._needs([node], fill.domain))
        fill.jobs.append(Keep(node, buffer))

    def _needs(self, roots: Sequence[Node], domain: frozenset[str]) -> list[Node]:
        """What a stage over `domain` takes from other stages, each of which exists on return."""

        def is_taken(node: Node) -> bool:
            if not isinstance(node, Map):
                return isinstance(node, State) or node in self.makers
            if is_map(node, "cast") and isinstance(node.args[0], Index):  # Counting is cheaper than loading.
                return False
            return self._chip(node.axes) < domain or (node in self.makers and (is_costly(node) or node in self.taken))

        needs = [node for node in walk(roots, is_taken) if is_taken(node)]
        for node in needs:
            if node in self.kept or node in self.makers:
                continue
            if isinstance(node, State):
                self._fold(node.fold)
            else:
                self._place([node], self._chip(node.axes))
        return needs

    def _place(
        self,
        roots: Sequence[Node],
        domain: frozenset[str],
        lane: str | None = None,
        over: str | None = None,
        reverse: bool | None = None,
        after: Sequence[Node] = (),
    ) -> Stage:
        """The stage that computes `roots`: one that exists if they fit there, else a new one, as early as may be.

        `lane` is an axis that must be across the lanes, and `over` the axis folded. A scan gives its `reverse`, and
        is scalar if it gives no `lane`. The stage comes after those that finish `after`.
        """
        if self.turned and domain == {self.rows, self.launch.sweep} and lane in (None, self.rows):
            lane, over = self.rows, self.launch.sweep
        body, needs, scanning = self._body(domain), self._needs(roots, domain), reverse is not None
        costly = [node for node in walk(roots, set(needs).__contains__) if node not in needs and is_costly(node)]
        across_lanes = scanning and lane == over
        if costly and across_lanes:
            self._place(costly, domain)
            needs, costly = self._needs(roots, domain), []
        required = scanning or lane is not None
        chosen = None if self.lanes is None else lane if required else self._natural_lane(roots, needs, domain, over)

        def position(node: Node) -> int:
            maker = self.makers.get(node) or self.kept[node][0][1]
            return body.index(maker) if maker in body else -1

        streamed = max((position(node) for node in needs if node in self.makers), default=-1)
        finished = max(
            (position(node) for node in (*needs, *after) if node not in self.makers or node in after), default=-1
        )
        copied = sum(nest in self.copies for nest in body)
        finished = max(finished, copied - 1)
        for index in range(max(streamed, finished + 1), len(body)):
            stage = body[index]
            if not isinstance(stage, Stage) or stage.domain != domain or (required and stage.lane != chosen):
                continue
            if stage in self.weavers:
                continue
            # A scan across the lanes and a costly function do not fit the registers together.
            if (across_lanes and any(map(is_costly, stage.nodes))) or (costly and stage.scans_across_lanes):
                continue
            if scanning and (stage.serial != over or stage.reverse not in (None, reverse)):
                continue
            if index == streamed or (stage.lane == chosen and stage.serial == (over or chosen)):
                break
        else:
            stage = Stage(domain, chosen, over or chosen)
            index = max(streamed, finished) + 1
            while index < len(body) and isinstance(body[index], Transpose):
                index += 1
            body.insert(index, stage)
        stage.reverse = stage.reverse if reverse is None else reverse
        self._connect(stage, roots, needs)
        return stage

    def _natural_lane(
        self, roots: Sequence[Node], needs: Sequence[Node], domain: frozenset[str], over: str | None
    ) -> str | None:
        """The axis along which the largest operand lies in memory, unless the schedule names another for folds."""
        if over and self.lanes in domain and self.lanes != self.launch.sweep:
            return self.lanes
        offers: list[tuple[bool, int, bool, str | None]] = []
        for node in walk(roots, set(needs).__contains__):
            rank = self.launch.sweep in node.axes, len(self._chip(node.axes))
            if isinstance(node, Input):
                offers.append((*rank, True, self.lanes if node.array in self.staging.woven else node.array.unit))
            elif node in needs and node in self.makers:
                offers.append((*rank, False, self.makers[node].lane))
            elif node in needs and self.kept[node][0][0].axes:
                offers.append((*rank, False, self.kept[node][0][0].axes[-1]))
        usable = sorted((offer for offer in offers if offer[3] in domain), key=lambda offer: offer[:3])
        if usable:
            return usable[-1][3]
        return next((axis for axis in (self.lanes, *reversed(self.order)) if axis in domain), None)

    def _connect(self, stage: Stage, roots: Sequence[Node], needs: Sequence[Node]) -> None:
        for node in walk(roots, lambda node: node in needs or node in stage.sources or node in stage.nodes):
            if node in stage.sources or node in stage.nodes or (node in needs and self.makers.get(node) is stage):
                continue
            if node in needs or (isinstance(node, Input) and self._stage_input(node, stage)):
                stage.sources[node] = self._source(node, stage.lane)
            else:
                stage.nodes[node] = None
                turned = isinstance(node, Input) and node.array in self.turned
                if turned or (isinstance(node, Map) and self._chip(node.axes) == stage.domain):
                    self.makers.setdefault(node, stage)

    def _stage_input(self, node: Input, reader: Stage) -> bool:
        """Copies an input on chip first where that saves gathering or converting its elements again and again."""
        domain, unit = self._chip(node.axes), node.array.unit
        gathered = reader.lane in domain and (reader.lane != unit or node.part is not None)
        converted = node.array.dtype in dtypes.HALVES and reader.lane not in domain and self.launch.sweep in domain
        transposed = gathered and reader.lane != unit and unit in domain
        again = domain < reader.domain or (self.resident and gathered and reader.lane != unit)
        woven = node.array in self.staging.woven
        pays = woven or transposed or ((gathered or converted) and again)
        if self.lanes is None or node.array in self.turned or not pays:
            return False
        if node not in self.kept:
            lane = self.lanes if woven else unit if unit in domain else reader.lane if gathered else self.launch.sweep
            buffer = self._woven_buffer(node.dtype, node.array) if woven else self._buffer(node.dtype, domain, lane)
            stage = Stage(domain, lane, lane, jobs=[Keep(node, buffer)], nodes={node: None})
            self._body(domain).insert(0, stage)
            self.kept[node] = [(buffer, stage)]
            self.copies.add(stage)
        return True

    def _source(self, node: Node, lane: str | None) -> Buffer:
        """A buffer that holds `node`, contiguous along `lane` if it has that axis."""
        if node not in self.kept:
            maker = self.makers[node]
            self.kept[node] = [(self._buffer(node.dtype, maker.domain, maker.lane), maker)]
            maker.jobs.append(Keep(node, self.kept[node][0][0]))
        for buffer, _ in self.kept[node]:
            if lane not in node.axes or lane not in buffer.axes[:-1]:
                return buffer
        source, producer = self.kept[node][0]
        copy, body = Transpose(source, self._buffer(source.dtype, source.axes, lane)), self._body(source.axes)
        body.insert(body.index(producer) + 1 if producer in body else 0, copy)
        self.kept[node].append((copy.target, copy))
        if producer in self.copies or producer not in body:
            self.copies.add(copy)
        return copy.target
