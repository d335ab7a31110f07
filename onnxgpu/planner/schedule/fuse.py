"""Groups stages into kernels.

A group loops over rows and, if it reduces, columns. A stage joins a group when it can be placed in that loop so that
it reads each of the group's tensors exactly where that is computed. This one rule gives epilogues, maps with several
outputs, and softmax and the norms however they are spelled.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import Reduction
from onnxgpu.codegen.product import SUMS, Product
from onnxgpu.codegen.shared_rows.tiling import Tiling
from onnxgpu.codegen.stencil_tiles import Stencil
from onnxgpu.ir.expr import ONE, TRUE, ZERO, Expr, held, index
from onnxgpu.ir.sizes import current, flatten, volume
from onnxgpu.ir.tensor import Index, Map, Reduce, Tensor
from onnxgpu.ir.traverse import LoadRewriter, Substitution, loads_in, masked, rebuild, walk
from onnxgpu.planner.schedule.inline import Stage
from onnxgpu.planner.schedule.placement import invert

MOST_DEPTH = 160
MOST_MEMBERS = 32
MOST_INPUTS = 128
MOST_BULKY_ELEMENTS = 1 << 16  # up to which a bulky epilogue still costs less than a launch


@dataclass(frozen=True)
class Member:
    """A tensor's position and value, in the group's variables."""

    position: Index
    value: Expr
    spans_columns: bool = False


@dataclass(eq=False)
class Group:
    """The work of one kernel: a loop over `rows`, and within it over `columns`, that computes the `members`."""

    anchor: Stage | None  # a product, or a stage that nothing can join; None for maps and reductions
    rows: Index
    is_constant: bool
    time: int  # groups run in this order
    columns: Index = ()
    members: dict[Tensor, Member] = field(default_factory=dict)
    reductions: list[Reduction] = field(default_factory=list)
    inputs: dict[Tensor, None] = field(default_factory=dict)
    origins: dict[str | None, None] = field(default_factory=dict)
    paired: Expr | None = None  # its product's column, if stages may read the other column of each pair too
    is_read: bool = False  # by another group
    stencil: Stencil | None = None  # the sliding window of its reduction, which the layout step finds
    tiling: Tiling | None = None  # how blocks share its rows, if they do; that step finds it too
    overwritten: Tensor | None = None  # the dead operand that its scatter updates in place
    cache_writes: dict[int, Group] = field(default_factory=dict)  # the scatters that its attention makes, by operand

    @property
    def outputs(self) -> Sequence[Tensor]:
        return list(self.members) if self.members or self.anchor is None else self.anchor.primitive.outputs


def _extent(variables: Iterable[Expr]) -> Expr:
    return volume(x.extent for x in variables)


def _loop_of(stage: Stage) -> Index:
    return (*stage.result.variables, *(stage.primitive.over if isinstance(stage.primitive, Reduce) else ()))


def _offset(tensor: Tensor, position: Sequence[Expr]) -> Expr:
    return flatten(position, tensor.extents)


class _MisplacedError(Exception):
    pass


def _place(stage: Stage, group: Group, loads: Sequence[Expr]) -> Index | None:
    """Returns the stage's loop variables in terms of the group's, by inverting its index into a member."""
    loop, rows, columns = _loop_of(stage), _extent(group.rows), _extent(group.columns)
    spans_columns = _extent(loop) is not rows
    if _extent(loop) is not (rows * columns if spans_columns else rows):
        return None
    if isinstance(stage.primitive, Reduce) and _extent(stage.result.variables) is not rows:
        return None
    own = [load for load in loads if load.attr in group.members]
    load = max(own, key=lambda load: group.members[load.attr].spans_columns)
    member = group.members[load.attr]
    if member.spans_columns and not spans_columns:  # it reads only a part of the member
        return None
    if volume(load.attr.extents) is not (rows * columns if member.spans_columns else rows):
        return None  # a gate has an element for each pair of columns, and a masked load could reach beyond those
    if load.args[1:] == loop and load.attr.extents == tuple(x.extent for x in loop):
        return member.position
    spare = (ZERO, ONE)
    if spans_columns and not member.spans_columns:
        spare = (flatten(group.columns, [x.extent for x in group.columns]), columns)
    return invert(loop, _offset(load.attr, load.args[1:]), _offset(load.attr, member.position), *spare)


def _places(stage: Stage, group: Group, loads: Sequence[Expr]) -> Iterator[Index | None]:
    """Yields the placements to try. A map may have two elements for each pair of columns, or one."""
    yield _place(stage, group, loads)
    if group.paired is None or not isinstance(stage.primitive, Map):
        return
    loop, load = stage.result.variables, next(load for load in loads if load.attr in group.members)
    own, known = (_offset(load.attr, at) for at in (load.args[1:], group.members[load.attr].position))
    even, odd = (_at_side(group.paired, side)(known) for side in (0, 1))
    if (gap := odd - even).is_const and gap.attr > 0:  # the offsets without the digit that tells a pair's sides apart
        own, known = (x // (gap * 2) * gap + x % gap for x in (own, even))
    elif volume(load.attr.extents) is _extent(group.rows):  # half as many offsets would be only a part of it
        return
    if _extent(loop) is _extent(group.rows):
        yield invert(loop, own, known, group.paired % 2, index(2))
    elif _extent(loop) * 2 is _extent(group.rows):
        yield invert(loop, own, known)


def _at_side(column: Expr, side: int) -> Substitution:
    return Substitution(((column, column // 2 * 2 + side),))


def _value_at(tensor: Tensor, position: Sequence[Expr], group: Group) -> Expr:
    """Returns a member's value at a position that the same thread computes."""
    member, column = group.members[tensor], group.paired
    wanted, own = _offset(tensor, position), _offset(tensor, member.position)
    if wanted is own:
        return member.value
    for place in () if column is None else (_at_side(column, 0), _at_side(column, 1)):
        if wanted is place(own):
            return place(member.value)
    raise _MisplacedError


def _from_registers(expressions: Sequence[Expr], group: Group) -> tuple[Expr, ...] | None:
    """Returns the expressions with the members' values for their loads, or None if one is read at another position."""

    def value_of(load: Expr, args: tuple[Expr, ...]) -> Expr:
        if load.attr not in group.members:
            return rebuild(load, args)
        is_for_a_row = bool(group.columns) and not group.members[load.attr].spans_columns
        if args[0] is not TRUE and not is_for_a_row:
            raise _MisplacedError
        return masked(_value_at(load.attr, args[1:], group), args[0])

    try:
        return tuple(map(LoadRewriter(value_of), expressions))
    except _MisplacedError:
        return None


def _would_slow(stage: Stage, group: Group) -> bool:
    """Returns whether a map is quicker in a launch of its own, with little code, than after a product."""
    is_large = group.anchor is not None and current(stage.result.size) > MOST_BULKY_ELEMENTS
    return is_large and any(map(cpp.is_bulky, walk(stage.expressions)))


def would_join(stage: Stage, group: Group) -> bool:
    """Returns whether a map that reads the group could be computed in its kernel."""
    loop = _place(stage, group, stage.loads) if group.members and not _would_slow(stage, group) else None
    if loop is None:
        return False
    placed = Substitution(zip(_loop_of(stage), loop, strict=True)).all(stage.expressions)
    return _from_registers(placed, group) is not None


class _Fuser:
    def __init__(self, results: Container[Tensor], across_nodes: bool) -> None:
        self.results, self.across_nodes = results, across_nodes
        self.groups: dict[Group, None] = {}
        self.home: dict[Tensor, Group] = {}
        self.reducer_of: dict[Expr, Group] = {}  # by a load that its first reduction makes
        self.clock = itertools.count()

    def add(self, stage: Stage) -> None:
        loads = stage.loads
        if isinstance(stage.primitive, Map | Reduce):
            producers = {self.home[load.attr]: None for load in loads if load.attr in self.home}
            for group in sorted(producers, key=lambda group: -group.time):
                places = _places(stage, group, loads) if self._may_join(stage, group, producers) else ()
                if any(self._join(stage, group, loop) for loop in places):
                    return
            if isinstance(stage.primitive, Reduce) and self._join_sibling(stage, loads, producers):
                return
            if stage.result in self.results and self._join_other_result(stage, loads, producers):
                return
        self._start(stage, loads)

    def _start(self, stage: Stage, loads: Sequence[Expr]) -> None:
        primitive, result = stage.primitive, stage.result
        anchor = None if isinstance(primitive, Map | Reduce) else stage
        group = Group(anchor, result.variables, result.is_constant, next(self.clock))
        self.groups[group] = None
        if anchor is None:
            if isinstance(primitive, Reduce):
                group.columns = primitive.over
                self._absorb_maps(stage, group, loads)
                self.reducer_of.update(dict.fromkeys(loads, group))
            if not self._join(stage, group, _loop_of(stage), is_first=True):
                raise AssertionError("a stage fits the loop that was made for it")
            return
        if isinstance(primitive, Product):
            group.members[result] = Member(result.variables, held(SUMS, result.dtype, *result.variables))
            group.paired = result.variables[primitive.column_axis] if primitive.holds_pairs else None
        self._record(stage, group, loads)

    def _is_compatible(self, stage: Stage, group: Group) -> bool:
        return (
            bool(group.members)
            and group.is_constant == stage.result.is_constant
            and (self.across_nodes or stage.origins.keys() == group.origins.keys())
            and len(group.members) < MOST_MEMBERS
            and len(group.inputs) + stage.load_count <= MOST_INPUTS
            and not _would_slow(stage, group)
        )

    def _may_join(self, stage: Stage, group: Group, producers: Iterable[Group]) -> bool:
        """Returns whether the stage's inputs are ready in time. A group that nothing reads yet can wait for them."""
        is_ready = not group.is_read or all(other.time <= group.time for other in producers)
        return is_ready and self._is_compatible(stage, group)

    def _join_sibling(self, stage: Stage, loads: Sequence[Expr], producers: Iterable[Group]) -> bool:
        """Joins a reduction to one that reads the same elements, though neither needs the other."""
        return any(
            group in self.groups
            and (*group.rows, *group.columns) == _loop_of(stage)
            and self._may_join(stage, group, producers)
            and self._join(stage, group, _loop_of(stage))
            for group in dict.fromkeys(self.reducer_of[load] for load in loads if load in self.reducer_of)
        )

    def _join_other_result(self, stage: Stage, loads: Sequence[Expr], producers: Iterable[Group]) -> bool:
        """Joins consecutive results of one shape and one source, such as a cache's keys and values."""
        group = next(reversed(self.groups), None)
        return (
            group is not None
            and isinstance(stage.primitive, Map)
            and (group.anchor, group.columns, group.rows) == (None, (), _loop_of(stage))
            and all(tensor in self.results for tensor in group.members)
            and any(load.attr in group.inputs for load in loads)
            and self._may_join(stage, group, producers)
            and self._join(stage, group, group.rows)
        )

    def _absorb_maps(self, stage: Stage, group: Group, loads: Sequence[Expr]) -> None:
        """Moves the maps that a new reduction reads once over into its loop."""
        loop = _loop_of(stage)
        for load in loads:
            source = self.home.get(load.attr)
            if source is None or source is group or source.anchor or source.columns or source.is_read:
                continue
            is_alone = sum(other.attr in source.members for other in loads) == 1
            if not (is_alone and self._is_compatible(stage, source) and next(iter(source.members)) is load.attr):
                continue
            is_whole = load.args[0] is TRUE and _extent(loop) is _extent(source.rows)
            if is_whole and invert(loop, _offset(load.attr, load.args[1:]), ZERO) is not None:
                place = Substitution(zip(source.rows, load.args[1:], strict=True))
                for tensor, member in source.members.items():
                    group.members[tensor] = Member(place.all(member.position), place(member.value), True)
                    self.home[tensor] = group
                group.inputs.update(source.inputs)
                group.origins.update(source.origins)
                del self.groups[source]

    def _join(self, stage: Stage, group: Group, loop: Index | None, *, is_first: bool = False) -> bool:
        if loop is None:
            return False
        primitive, position = stage.primitive, loop[: stage.result.rank]
        spans_columns = any(not x.variables.isdisjoint(group.columns) for x in position)
        if isinstance(primitive, Reduce) and (spans_columns or not group.columns):
            return False
        placed = Substitution(zip(_loop_of(stage), loop, strict=True)).all(stage.expressions)
        values = _from_registers(placed, group)
        if values is None or (not is_first and max(x.depth for x in values) > MOST_DEPTH):
            return False
        if isinstance(primitive, Reduce):
            names = (f"total{len(group.reductions)}_{k}" for k in range(len(values)))
            results = tuple(held(name, x.dtype, *group.rows) for name, x in zip(names, values, strict=True))
            group.reductions.append(Reduction(values, primitive.combiner, results))
            values = results
        for tensor, value in zip(primitive.outputs, values, strict=True):
            group.members[tensor] = Member(position, value, spans_columns)
        self._record(stage, group, loads_in(placed))
        return True

    def _record(self, stage: Stage, group: Group, loads: Sequence[Expr]) -> None:
        for load in loads:
            source = self.home.get(load.attr)
            if source is not group:
                group.inputs[load.attr] = None
                if source is not None:
                    source.is_read = True
                    if source.time > group.time:
                        group.time = next(self.clock)
        group.origins.update(stage.origins)
        self.home.update(dict.fromkeys(stage.primitive.outputs, group))


def fuse(stages: Iterable[Stage], results: Container[Tensor], across_nodes: bool) -> list[Group]:
    """Returns the groups in the order in which they run. `results` are the tensors that outlive the segment."""
    fuser = _Fuser(results, across_nodes)
    for stage in stages:
        fuser.add(stage)
    return sorted(fuser.groups, key=lambda group: group.time)
