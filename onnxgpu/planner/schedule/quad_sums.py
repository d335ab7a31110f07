"""Moves the sums of a folded norm into epilogues: those of bands to the product before, and of rows to those after."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxgpu.codegen.epilogue.quads import BAND_SUM, QUAD, ROW_SUM, BandSums, RowSums
from onnxgpu.codegen.product import SUMS, Product
from onnxgpu.ir.expr import TRUE, Expr, held, variable
from onnxgpu.ir.sizes import flatten
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.traverse import LoadRewriter, Substitution, loads_in, rebuild, substitute, walk
from onnxgpu.planner.schedule.fuse import Group, Member
from onnxgpu.planner.schedule.placement import invert
from onnxgpu.planner.segment_ir import SegmentIR

# Each tile adds up its rows anew. Beyond this many bytes of a row on each multiprocessor, a launch is quicker.
MOST_REPEATED_BYTES = 3072
_TILE_ELEMENTS = 128 * 256


def _is_of(group: Group, kind: type) -> bool:
    """Returns whether a group has only reductions of one kind, and maps of their results."""
    is_plain = group.anchor is None and not any(x.spans_columns for x in group.members.values())
    return is_plain and sum(isinstance(x.primitive, kind) for x in group.members) == len(group.reductions) > 0


def _product_of(group: Group) -> Product | None:
    product = group.anchor.primitive if group.anchor and group.members else None
    return product if isinstance(product, Product) and product.has_quads else None


def _with_sums(group: Group, terms: Sequence[Expr], name: str, *operands: Expr) -> Substitution:
    """Returns the substitution of placeholders with these terms for the results of the group's reductions."""
    sums: dict[Expr, Expr] = {}
    for reduction, term in zip(group.reductions, terms, strict=True):
        sums[reduction.results[0]] = held(name, term.dtype, Substitution(sums.items())(term), *operands)
    return Substitution(sums.items())


def _move_band_sums(group: Group, producer: Group) -> bool:
    product, (band, row), (within,) = _product_of(producer), group.rows, group.columns
    if product is None or product.packing is None or producer.rows[0].extent is not row.extent:
        return False
    # A lane is a pair of columns if the epilogue has a gate, and then so must be each of the band's.
    values = [x.value for x in producer.members.values()]
    per_lane = 1 + any(x.op == "held" and x.attr == SUMS and x.args != producer.rows for x in walk(values))
    is_band = within.extent.attr * per_lane == QUAD * product.packing.lanes
    if not is_band or producer.rows[1].extent is not band.extent * within.extent * per_lane:
        return False
    loads, column = loads_in([x.values[0] for x in group.reductions]), producer.rows[1] // per_lane
    offsets = [[flatten(at, x.attr.extents) for at in (x.args[1:], producer.members[x.attr].position)] for x in loads]
    loop = invert((band, row, within), offsets[0][0], offsets[0][1])
    if (
        loop is None
        or producer.rows[1] in loop[1].variables
        or (loop[0], loop[2]) != (column // within.extent, column % within.extent)
    ):
        return False
    place = Substitution(zip((band, row, within), loop, strict=True))
    if any(x.args[0] is not TRUE for x in loads) or any(place(own) is not known for own, known in offsets):
        return False
    # The loads become placeholders first, as the two groups' variables may have the same names.
    stand_ins = {load: held(f"load {number}", load.dtype) for number, load in enumerate(loads)}
    terms = [LoadRewriter(lambda load, _: stand_ins[load])(x.values[0]) for x in group.reductions]
    with_sums = _with_sums(group, terms, BAND_SUM)
    with_values = Substitution((x, producer.members[load.attr].value) for load, x in stand_ins.items())
    for tensor, member in group.members.items():
        producer.members[tensor] = Member(place.all(member.position), with_values(with_sums(member.value)))
    producer.origins.update(group.origins)
    return True


def _move_row_sums(ir: SegmentIR, group: Group, reader: Group) -> None:
    if _product_of(reader) is None or reader.anchor is None:
        return
    (part,), context = group.columns, ir.context
    rounds = context.guess(reader.rows[0].extent * reader.rows[1].extent) / _TILE_ELEMENTS
    row_bytes = part.extent.attr * sum(x.dtype.itemsize for x in group.inputs)
    loads = [x for x in loads_in(x.value for x in reader.members.values()) if x.attr in group.members]
    is_by_row = all(x.variables <= {reader.rows[0]} and x.args[0] is TRUE and not x.args[-1].reads for x in loads)
    is_by_row = is_by_row and all(group.members[x.attr].position == group.rows for x in loads)
    is_operand = any(x.attr in group.members for x in reader.anchor.loads)
    if is_operand or not is_by_row or rounds / context.options.target.multiprocessors * row_bytes > MOST_REPEATED_BYTES:
        return
    own_part = variable("part", part.extent)
    with_sums = _with_sums(group, [x.values[0] for x in group.reductions], ROW_SUM, part)

    def value_of(load: Expr, args: tuple[Expr, ...]) -> Expr:
        if load.attr not in group.members:
            return rebuild(load, args)
        return substitute(with_sums(group.members[load.attr].value), (*group.rows, part), (*args[1:], own_part))

    rewrite = LoadRewriter(value_of)
    reader.members = {
        x: dataclasses.replace(member, value=rewrite(member.value)) for x, member in reader.members.items()
    }
    reader.inputs = {x: None for x in (*reader.inputs, *group.inputs) if x not in group.members}
    reader.origins.update(group.origins)


def move_sums_into_epilogues(ir: SegmentIR) -> None:
    home: dict[Tensor, Group] = {tensor: group for group in ir.groups for tensor in group.outputs}
    moved: set[Group] = set()
    for group in ir.groups:
        sources = {home.get(x) for x in group.inputs}
        if _is_of(group, BandSums) and len(sources) == 1 and (producer := sources.pop()):
            moved.update([group] * _move_band_sums(group, producer))
    for group in ir.groups:
        if _is_of(group, RowSums):
            readers = [x for x in ir.groups if not x.inputs.keys().isdisjoint(group.members)]
            for reader in readers:
                _move_row_sums(ir, group, reader)
            moved.update([group] * all(x.inputs.keys().isdisjoint(group.members) for x in readers))
    ir.groups = [x for x in ir.groups if x not in moved]
