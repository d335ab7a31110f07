"""Writes a segment's IR as text after each pass. docs/planner.md explains the notation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnxgpu.codegen.attention import Attention
from onnxgpu.codegen.product import Product
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.printer import print_expressions
from onnxgpu.ir.tensor import (
    Computed,
    ConcatView,
    Constant,
    Conv,
    Custom,
    Input,
    Map,
    Primitive,
    RaggedReduce,
    Reduce,
    Scan,
    Scatter,
    Tensor,
)
from onnxgpu.plan.data import Buffer
from onnxgpu.planner.schedule.fuse import Group
from onnxgpu.planner.segment_ir import SegmentIR

_Statement = tuple[str, Sequence[Expr]]  # a format string, and the expressions for its fields


def _fields(count: int) -> str:
    return ", ".join(["{}"] * count)


def _loop(variables: Iterable[Expr]) -> _Statement:
    moving = [x for x in variables if not x.is_const]
    return ", ".join(f"{x} < {{}}" for x in moving) or "one element", [x.extent for x in moving]


def _comment(origins: Iterable[str | None]) -> str:
    names = [repr(name) for name in dict.fromkeys(origins) if name is not None]
    return f"  # {', '.join(names)}" if names else ""


class IRWriter:
    """An observer of the passes. A tensor keeps its number from pass to pass, so that the texts can be compared."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}  # by the name of the pass
        self._numbers: dict[Tensor, int] = {}

    def __call__(self, step: str, ir: SegmentIR) -> None:
        if step not in self.texts:  # a second pipeline only advances the random state
            self.texts[step] = "".join(f"{line}\n" for line in self._lines(ir))

    def _name(self, tensor: Tensor) -> str:
        return f"%{self._numbers.setdefault(tensor, len(self._numbers))}"

    def _declared(self, tensors: Iterable[Tensor]) -> str:
        return ", ".join(f"{self._name(x)}: {x.dtype}{list(x.shape)}" for x in tensors)

    def _lines(self, ir: SegmentIR) -> Iterator[str]:
        graph = ir.graph
        for tensor in dict.fromkeys(x for primitive in graph.primitives() for x in primitive.inputs):
            if graph.is_given(tensor):
                source = tensor.primitive
                kind = "constant" if isinstance(source, Constant) else "given"
                yield f"{self._declared([tensor])} = {f'input {source.name!r}' if isinstance(source, Input) else kind}"
        if ir.groups:
            for number, group in enumerate(ir.groups):
                yield from self._group(number, group)
        elif ir.stages:
            for stage in ir.stages:
                yield from self._primitive(stage.primitive, stage.expressions, reversed(stage.origins))
        else:
            for primitive in graph.primitives():
                expressions = primitive.expressions if isinstance(primitive, Computed) else ()
                yield from self._primitive(primitive, expressions, graph.origins(primitive.outputs[0]))
        yield from self._storages(ir)
        for tensor, destination in ir.destinations.items():
            yield f"{destination.kind} {destination.key!r} = {self._name(tensor)}"

    def _block(self, statements: Sequence[_Statement]) -> Iterator[str]:
        definitions, texts = print_expressions([x for _, fields in statements for x in fields], self._name)
        yield from (f"  {line}" for line in definitions)
        remaining = iter(texts)
        for template, fields in statements:
            yield "  " + template.format(*(next(remaining) for _ in fields))

    def _primitive(
        self, primitive: Primitive, expressions: Sequence[Expr], origins: Iterable[str | None]
    ) -> Iterator[str]:
        yield f"{self._declared(primitive.outputs)} = {self._heading(primitive)}{_comment(origins)}"
        yield from self._block(self._statements(primitive, expressions))

    def _heading(self, primitive: Primitive) -> str:
        kind = type(primitive).__name__
        if isinstance(primitive, Computed):
            return f"{kind}, stored" if isinstance(primitive, Map) and primitive.is_kept else kind
        details = list(map(self._name, getattr(primitive, "operands", primitive.inputs)))
        if isinstance(primitive, Conv | Product) and (window := primitive.window) is not None:
            details += [f"{name}={list(sizes)}" for name, sizes in vars(window).items()]
            details.append(f"groups={primitive.groups}")
        if isinstance(primitive, Product):
            details += [f"tier={primitive.tier}", f"element={primitive.element}"]
        if isinstance(primitive, ConcatView):
            details.append(f"axis={primitive.axis}")
        return f"{kind}({', '.join(details)})"

    def _statements(self, primitive: Primitive, expressions: Sequence[Expr]) -> list[_Statement]:
        if isinstance(primitive, Product | Custom | ConcatView):
            count = len(primitive.operands)
            others = expressions[count:] or (primitive.others if isinstance(primitive, Product) else ())
            of_attention = ("score {}", "first key {}", "end of keys {}")
            labels = of_attention if isinstance(primitive, Attention) else ("computes {}",) * len(others)
            labelled = zip(labels, others, strict=False)
            return [*(("operand {}", [x]) for x in expressions[:count]), *((label, [x]) for label, x in labelled)]
        if isinstance(primitive, Scatter):
            (value, mask, *rest), (loop, extents) = expressions, _loop(primitive.over)
            write = f"for {loop}: [{_fields(primitive.rank)}] {primitive.reduction or ''}= {{}} if {{}}"
            initial = [("initially {}", [x]) for x in rest[primitive.rank :]]
            return [*initial, (write, [*extents, *rest[: primitive.rank], value, mask])]
        if isinstance(primitive, RaggedReduce):
            combining = _combining(primitive.over, expressions[:1], primitive.combiner.combined)
            return [("rows from {} to {}", expressions[1:]), combining]
        if isinstance(primitive, Reduce | Scan):
            over = primitive.over if isinstance(primitive, Reduce) else primitive.outputs[0].variables[-1:]
            return [_combining(over, expressions, primitive.combiner.combined)]
        return [("{}", [x]) for x in expressions]

    def _group(self, number: int, group: Group) -> Iterator[str]:
        outputs = self._declared(group.outputs)
        yield f"{'prologue ' * group.is_constant}group {number}: {outputs}{_comment(reversed(group.origins))}"
        loop, extents = _loop(group.rows)
        statements: list[_Statement] = [(f"for {loop}", extents)] if group.members else []
        if (stage := group.anchor) is not None:
            heading = "sums = " * bool(group.members) + self._heading(stage.primitive)
            heading += f", in place of {self._name(group.overwritten)}" if group.overwritten else ""
            statements += [(heading, ()), *self._statements(stage.primitive, stage.expressions)]
        for reduction in group.reductions:
            template, fields = _combining(group.columns, reduction.values, reduction.combiner.combined)
            statements.append((f"{_fields(len(reduction.results))} = {template}", [*reduction.results, *fields]))
        for tensor, member in group.members.items():
            statements.append(
                (f"{self._name(tensor)}[{_fields(tensor.rank)}] = {{}}", [*member.position, member.value])
            )
        yield from self._block(statements)

    def _storages(self, ir: SegmentIR) -> Iterator[str]:
        buffers: dict[Buffer, int] = {}
        guess = ir.context.guess
        for tensor, storage in sorted(ir.storages.items(), key=lambda item: int(self._name(item[0])[1:])):
            buffer = storage.buffer
            start, *strides = map(guess, (storage.start, *storage.strides))
            where = f"buffer {buffers.setdefault(buffer, len(buffers))} ({buffer.kind}, {guess(buffer.nbytes)} bytes)"
            yield f"store {self._name(tensor)} as {storage.dtype} in {where}, start {start}, strides {strides}"


def _combining(over: Sequence[Expr], values: Sequence[Expr], combined: Sequence[Expr]) -> _Statement:
    (loop, extents), fields = _loop(over), _fields(len(values))
    return f"combine {fields} over {loop} by {fields}", [*values, *extents, *combined]
