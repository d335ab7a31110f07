"""Rounds the channels between convolutions up to whole vectors, where no vector divides them.

The added channels repeat the last one, so they meet no value that it does not. The next convolution leaves them out.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnxgpu.ir import scalar
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import round_up
from onnxgpu.ir.tensor import Conv, Map, Primitive, Reduce, Tensor, variables_for
from onnxgpu.ir.traverse import LoadRewriter, Substitution, rebuild, walk
from onnxgpu.ir.views import replaced, resized, slice_axis
from onnxgpu.plan.options import Options
from onnxgpu.planner.passes.tiers import FEW, tensor_core_element
from onnxgpu.planner.segment_graph import SegmentGraph

VECTOR = 8  # channels


def _has_plain_weights(conv: Conv) -> bool:
    return conv.weights.is_constant and not conv.is_constant and conv.x.dtype.itemsize > 1


def _starts_a_stretch(primitive: Primitive, options: Options) -> bool:
    if not isinstance(primitive, Conv) or primitive.groups > 1 or not _has_plain_weights(primitive):
        return False
    channels = primitive.weights.shape[0]
    is_ragged = channels > FEW and channels % VECTOR != 0
    return is_ragged and tensor_core_element(primitive.x, primitive.outputs[0], options) is not None


def _keeps_channels_apart(primitive: Primitive, ragged: Mapping[Tensor, object]) -> bool:
    """Returns whether each of its channels needs only that channel of some ragged tensors, and constants."""
    result, sources = primitive.outputs[0], [x for x in primitive.inputs if x in ragged]
    if not sources or result.rank < 2 or any(x.extents[1] is not result.extents[1] for x in sources):
        return False
    if isinstance(primitive, Conv):
        return primitive.groups == result.shape[1] and _has_plain_weights(primitive)
    is_plain = isinstance(primitive, Map) and type(primitive) is Map and not primitive.is_kept
    if not isinstance(primitive, Map | Reduce) or not (is_plain or type(primitive) is Reduce):
        return False
    channel = result.variables[1]

    def is_apart(x: Expr) -> bool:
        if x.op == "load" and x.attr in ragged:
            return x.args[2] is channel and x.args.count(channel) == 1
        return channel not in x.args or (x.op == "load" and x.attr.is_constant and x.args.count(channel) == 1)

    is_single = len(primitive.outputs) == 1 and channel not in primitive.expressions
    return is_single and all(map(is_apart, walk(primitive.expressions)))


def _tensors_to_pad(graph: SegmentGraph, options: Options) -> list[Tensor]:
    """Returns the stretches that only convolutions read. Any other reader might have shared a kernel with them."""
    stretches: dict[Tensor, set[Tensor]] = {}
    for primitive in graph.primitives():
        result = primitive.outputs[0]
        if _starts_a_stretch(primitive, options):
            stretches[result] = {result}
        elif _keeps_channels_apart(primitive, stretches):
            joined = {result}.union(*(stretches.get(x, ()) for x in primitive.inputs))
            stretches.update(dict.fromkeys(joined, joined))
    consumers, roots = graph.consumers() if stretches else {}, set(graph.roots)

    def is_exposed(tensor: Tensor) -> bool:
        others = (x for x in consumers[tensor] if x.outputs[0] not in stretches[tensor])
        return tensor in roots or not all(isinstance(x, Conv) and x.weights is not tensor for x in others)

    exposed = set(filter(is_exposed, stretches))
    return [tensor for tensor, stretch in stretches.items() if exposed.isdisjoint(stretch)]


def _repeating_last(x: Tensor, axis: int, channels: int) -> Tensor:
    shape = resized(x.shape, axis, round_up(channels, VECTOR))
    return generate(shape, lambda *at: x[replaced(at, axis, scalar.minimum(at[axis], channels - 1))])


def _padded(tensor: Tensor, primitive: Primitive, done: Mapping[Tensor, Tensor]) -> Tensor:
    channels, channel = int(tensor.shape[1]), tensor.variables[1]
    shape = resized(tensor.shape, 1, round_up(channels, VECTOR))
    if isinstance(primitive, Conv):
        x, groups = (primitive.x, 1) if primitive.groups == 1 else (done[primitive.x], int(shape[1]))
        weights = _repeating_last(primitive.weights, 0, channels)
        return Tensor(shape, tensor.dtype, Conv(x, weights, primitive.window, groups))

    def redirected(load: Expr, args: tuple[Expr, ...]) -> Expr:
        if load.attr in done:
            return done[load.attr].load(args[1:], args[0])
        if channel not in args:
            return rebuild(load, args)
        return stored(_repeating_last(load.attr, args.index(channel) - 1, channels)).load(args[1:], args[0])

    assert isinstance(primitive, Map | Reduce)
    widened = Substitution([(channel, variables_for(shape)[1])])
    values = widened.all(map(LoadRewriter(redirected), primitive.expressions))
    if isinstance(primitive, Reduce):
        return Tensor(shape, tensor.dtype, Reduce(values, primitive.over, primitive.combiner))
    return Tensor(shape, tensor.dtype, Map(values[0]))


def pad_channels(graph: SegmentGraph, options: Options) -> None:
    """Pads each stretch: a convolution's result, with the maps, pools and depthwise convolutions that follow it."""
    done: dict[Tensor, Tensor] = {}
    for tensor in _tensors_to_pad(graph, options) if options.allows("layout") else ():
        done[tensor] = _padded(tensor, graph.definition(tensor), done)
        graph.redefine(tensor, slice_axis(done[tensor], 1, 0, tensor.shape[1]))
