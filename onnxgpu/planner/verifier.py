"""Checks a segment's IR after each pass, so that a broken invariant is put down to the pass that broke it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnxgpu.codegen.attention import PRODUCTS, Attention, score_variables
from onnxgpu.codegen.epilogue.quads import BAND_SUM, ROW_SUM
from onnxgpu.codegen.product import SUMS, Product
from onnxgpu.ir import algebra
from onnxgpu.ir.dtypes import BOOL, INDEX
from onnxgpu.ir.expr import ZERO, Expr
from onnxgpu.ir.sizes import current, flatten, unflatten
from onnxgpu.ir.tensor import (
    Computed,
    ConcatView,
    Custom,
    Extension,
    MatMul,
    Primitive,
    RaggedReduce,
    Reduce,
    Scan,
    Scatter,
    Tensor,
)
from onnxgpu.ir.traverse import Substitution, loads_in, walk
from onnxgpu.ir.views import replaced
from onnxgpu.plan.data import Buffer
from onnxgpu.planner.schedule.fuse import Group
from onnxgpu.planner.segment_ir import SegmentIR

_ON_ONE_TYPE = frozenset({"sum", "product", "add", "sub", "mul", "div", "min", "max", "lt", "le", "eq", "and", "or"})


class InvalidIRError(AssertionError):
    """The IR breaks an invariant. That is a fault in onnxgpu, never in the model."""


def _require(condition: bool, subject: Tensor, complaint: str) -> None:
    if not condition:
        raise InvalidIRError(f"{subject!r} of the node {subject.origin!r} {complaint}")


def _shape(tensor: Tensor) -> list[int]:
    return list(map(current, tensor.shape))


class Verifier:
    """It checks each expression and primitive once, however many passes leave it alone."""

    def __init__(self) -> None:
        self._checked: set[Expr | Primitive] = set()

    def check(self, step: str, ir: SegmentIR) -> None:
        try:
            if ir.storages:
                _check_storages(ir)
                _check_sharing(ir)
            elif ir.groups:
                self._check_groups(ir)
                _check_overwrites(ir)
            elif ir.stages:
                self._check_stages(ir)
            else:
                self._check_graph(ir)
        except InvalidIRError as error:
            raise InvalidIRError(f"after the pass {step!r}, {error}") from None

    def _check_graph(self, ir: SegmentIR) -> None:
        graph = ir.graph
        for tensor, equal in graph.redefined.items():
            _require(_shape(equal) == _shape(tensor), tensor, f"is redefined as {equal!r}, of another shape")
        _check_order(ir, [(x.inputs, x.outputs) for x in graph.primitives()])
        for primitive in graph.primitives():
            if primitive not in self._checked:
                self._checked.add(primitive)
                self._check_primitive(primitive, primitive.expressions if isinstance(primitive, Computed) else ())

    def _check_primitive(self, primitive: Primitive, expressions: Sequence[Expr]) -> None:
        result = primitive.outputs[0]
        _require(not result.is_constant or all(x.is_constant for x in primitive.inputs), result, "is no constant")
        if isinstance(primitive, MatMul):
            a, b = _shape(primitive.a), _shape(primitive.b)
            fits = a[:-2] == b[:-2] and a[-1] == b[-2] and _shape(result) == [*a[:-1], b[-1]]
            _require(fits, result, f"is no product of shapes {a} and {b}")
        elif isinstance(primitive, Attention):
            self._check_expressions(primitive.others, result, score_variables(*primitive.operands[:2]), PRODUCTS)
        elif isinstance(primitive, Scatter):
            _require(primitive.rank == result.rank, result, f"is written at {primitive.rank} indices")
            _require(expressions[0].dtype is result.dtype, result, f"is given values of {expressions[0].dtype}")
            self._check_expressions(expressions[: 2 + primitive.rank], result, primitive.over)
            self._check_expressions(expressions[2 + primitive.rank :], result, result.variables)
        elif isinstance(primitive, RaggedReduce):
            _require(expressions[0].dtype is result.dtype, result, f"is given values of {expressions[0].dtype}")
            self._check_expressions(expressions[:1], result, (*result.variables, *primitive.over))
            self._check_expressions(expressions[1:], result, result.variables[:1])
        elif isinstance(primitive, Computed):
            over = primitive.over if isinstance(primitive, Reduce) else ()
            self._check_expressions(expressions, result, (*result.variables, *over))
            types = [x.dtype for x in expressions]
            _require(types == [x.dtype for x in primitive.outputs], result, f"is given values of {types}")
            if isinstance(primitive, Reduce | Scan):
                _require(types == [x.dtype for x in primitive.combiner.combined], result, "combines other types")

    def _check_expressions(self, roots: Sequence[Expr], owner: Tensor, bound: Iterable[Expr], *held: str) -> None:
        """`bound` are the loop variables around the expressions, and `held` names their placeholders."""
        for x in set[Expr]().union(*(root.variables for root in roots)).difference(bound):
            _require(x.op == "held" and x.attr in held, owner, f"uses the variable {x}, which no loop binds")
        for x in walk(roots, lambda x: x not in self._checked):
            self._checked.add(x)
            types = [arg.dtype for arg in x.args]
            if x.op == "load":
                fits = types == [BOOL, *[INDEX] * x.attr.rank] and x.dtype is x.attr.dtype
                _require(fits, owner, "has a load of the wrong rank or type")
            elif x.op == "where":
                _require(types == [BOOL, x.dtype, x.dtype], owner, "chooses between different types")
            elif x.op in _ON_ONE_TYPE:
                _require(len(set(types)) == 1, owner, "has an operation on different types")

    def _check_stages(self, ir: SegmentIR) -> None:
        _check_order(ir, [([load.attr for load in x.loads], x.primitive.outputs) for x in ir.stages])
        for stage in ir.stages:
            _require(
                isinstance(stage.primitive, Computed | Product | Custom | ConcatView), stage.result, "has no kernel"
            )
            self._check_primitive(stage.primitive, stage.expressions)

    def _check_groups(self, ir: SegmentIR) -> None:
        _check_order(ir, [(group.inputs, group.outputs) for group in ir.groups])
        for group in ir.groups:
            self._check_group(group)
            _check_last_positions(ir, group)

    def _check_group(self, group: Group) -> None:
        owner = group.outputs[0]
        if group.anchor is not None:
            self._check_primitive(group.anchor.primitive, group.anchor.expressions)
        values = [x for member in group.members.values() for x in (member.value, *member.position)]
        values += [x for reduction in group.reductions for x in reduction.values]
        totals = [x.attr for reduction in group.reductions for x in reduction.results]
        parts = [x.args[1] for value in values for x in value.variables if x.op == "held" and x.attr == ROW_SUM]
        self._check_expressions(values, owner, (*group.rows, *group.columns, *parts), SUMS, BAND_SUM, ROW_SUM, *totals)
        for load in loads_in((*values, *(group.anchor.expressions if group.anchor else ()))):
            _require(load.attr in group.inputs, load.attr, "is read by a kernel that does not list it as an input")
        for tensor, member in group.members.items():
            fits = member.value.dtype is tensor.dtype and len(member.position) == tensor.rank
            _require(fits, tensor, "has another type or rank in its kernel")


def _check_last_positions(ir: SegmentIR, group: Group) -> None:
    """Checks that the last turn of a group's loops still computes an element of each member."""
    last = Substitution((x, x.extent - 1) for x in (*group.rows, *group.columns) if not x.is_const)
    for tensor, member in group.members.items():
        position = map(ir.assumptions.evaluate.integer, last.all(member.position))
        is_inside = tensor.is_empty or all(x < size for x, size in zip(position, _shape(tensor), strict=True))
        _require(is_inside, tensor, "is computed beyond its end")


def _check_order(ir: SegmentIR, steps: Iterable[tuple[Iterable[Tensor], Iterable[Tensor]]]) -> None:
    """Checks that steps, each with its inputs and outputs, can run in this order and compute all roots."""
    known: set[Tensor] = set()
    for inputs, outputs in (*steps, (ir.graph.roots, ())):
        for tensor in inputs:
            _require(tensor in known or ir.graph.is_given(tensor), tensor, "is read before it is computed")
        known.update(outputs)


def _check_storages(ir: SegmentIR) -> None:
    evaluate = ir.assumptions.evaluate.integer
    for tensor in (*ir.destinations, *(x for group in ir.groups for x in group.inputs)):
        _require(tensor in ir.storages, tensor, "is read from memory but has no storage")
    for tensor, storage in ir.storages.items():
        _require(len(storage.strides) == tensor.rank, tensor, f"has {len(storage.strides)} strides")
        span = 1
        for stride, size in sorted(zip(map(evaluate, storage.strides), _shape(tensor), strict=True)):
            _require(size < 2 or tensor.is_empty or stride >= span, tensor, "has strides under which elements overlap")
            span += stride * (size - 1)
        fits = 0 <= evaluate(storage.start) <= evaluate(storage.buffer.nbytes) // storage.dtype.itemsize - span
        _require(fits or tensor.is_empty, tensor, "reaches beyond its buffer")


def _check_overwrites(ir: SegmentIR) -> None:
    """Checks that a tensor that is updated in place is donated or computed by each run, and is not read afterwards."""
    views = [x.anchor.primitive for x in ir.groups if x.anchor and isinstance(x.anchor.primitive, ConcatView)]
    live = {*ir.destinations, *(x for view in views for x in (*view.operands, *view.outputs))}
    for group in reversed(ir.groups):
        for result in group.outputs if group.overwritten is None else ():
            if result in ir.donors and ir.destinations[result].kind == "input":
                is_read = ir.donors[result] in live or ir.donors[result] in group.inputs
                _require(not is_read, result, "takes the place of an input that is still live")
        if (base := group.overwritten) is not None:
            is_temporary = not ir.graph.is_given(base) and not base.is_constant
            _require(
                is_temporary or base is ir.donors.get(group.outputs[0]), base, "is overwritten, but outlasts a run"
            )
            is_unchanged = group.anchor is not None and isinstance(group.anchor.primitive, Extension)
            _require(is_unchanged or base not in live, base, "is overwritten while it is still live")
        live.update(group.inputs)


def _check_sharing(ir: SegmentIR) -> None:
    """Checks that a buffer's tensors are just where its Concats and in-place updates expect them."""
    storages = ir.storages
    parts: set[Tensor] = set()

    def address(tensor: Tensor, position: Sequence[Expr]) -> tuple[object, ...]:
        storage = storages[tensor]
        return storage.buffer, storage.dtype, storage.start + algebra.dot(position, storage.strides)

    def require_at(part: Tensor, whole: Tensor, position: Sequence[Expr]) -> None:
        parts.add(part)
        _require(address(part, part.variables) == address(whole, position), part, f"is not in its place in {whole!r}")

    for group in ir.groups:
        result = group.outputs[0]
        if (base := group.overwritten) is not None and base is ir.donors.get(result):
            places = {(x.buffer.kind, x.buffer.key, x.strides, x.start) for x in (storages[base], storages[result])}
            _require(len(places) == 1, result, "is not in the place of the input that it updates")
        elif base is not None:
            require_at(base, result, unflatten(flatten(base.variables, base.extents), result.extents))
        if group.anchor and isinstance(view := group.anchor.primitive, ConcatView):
            start = ZERO
            for part in view.operands:
                require_at(part, result, replaced(part.variables, view.axis, part.variables[view.axis] + start))
                start += algebra.unwrap(part.extents[view.axis])
            _require(ir.context.guess(start) == _shape(result)[view.axis], result, "is not filled by its operands")
    owners: dict[Buffer, Tensor] = {}
    for tensor in storages.keys() - parts:
        _require(owners.setdefault(storages[tensor].buffer, tensor) is tensor, tensor, "overlaps an unrelated tensor")
