"""Runs one operator through `onnx.reference`, with the overrides in place."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnxgpu.support.plugins import find as find_user_operator
from onnxgpu.validation.reference import early_opsets, leniency, overrides, precision  # noqa: F401  (importing registers the overrides)
from onnxgpu.validation.reference.calls import Call
from onnxgpu.validation.reference.evaluation import Value
from onnxgpu.validation.reference.registry import ANY_DOMAIN, OVERRIDES, overrides_used
from onnxgpu.validation.reference.user_operators import run_user_operator

# NumPy fills an array of strings with the number 0, where the standard has the empty string.
_FILLING = frozenset({"CenterCropPad", "GridSample", "Pad", "Trilu"})

OperatorRunner = Callable[[onnx.NodeProto, str, Mapping[str, int], Sequence[Value]], list[Value]]


def run_operator(node: onnx.NodeProto, domain: str, opsets: Mapping[str, int], inputs: Sequence[Value]) -> list[Value]:
    if not onnx.defs.has(node.op_type, domain) and (operator := find_user_operator(domain, node.op_type)):
        return run_user_operator(operator, node, inputs)
    if (ANY_DOMAIN, node.op_type) in OVERRIDES:
        domain, opsets = ANY_DOMAIN, {ANY_DOMAIN: 1}
    if domain not in opsets:
        raise ValueError(f"the model imports no opset for domain {domain!r}")
    types = precision.output_types(node, domain, opsets[domain], inputs)
    wide = precision.computes_wide(node, inputs, types)
    inputs = [precision.widened(value) if wide else precision.rounded(value) for value in inputs]
    if wide:
        overrides_used.get()[precision.WIDENING] = precision.WIDENING_REASON
    if not domain:
        call = Call.of(node, opsets[""], inputs)
        if call.opset < early_opsets.RESTATED_IN:
            early_opsets.restate(call)
        leniency.tidy(call)
        node, inputs, opsets = call.node(), call.inputs, {**opsets, "": call.opset}

    feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    graph = onnx.GraphProto(node=[node], input=[_value_info(*feed) for feed in feeds.items()])
    graph.node[0].domain = domain
    evaluator = ReferenceEvaluator(graph, opsets=dict(opsets), new_ops=_new_ops(node, domain, opsets, inputs))
    names = [name for name in node.output if name]
    results = dict(zip(names, evaluator.run(names, feeds), strict=True))
    if node.op_type in _FILLING and np.asarray(results[names[0]]).dtype == object:
        results[names[0]] = np.where(results[names[0]] == 0, "", results[names[0]])
    finish = precision.as_wide_result if wide else precision.as_onnx_value
    return [finish(results.get(name), types.get(i)) for i, name in enumerate(node.output)]


def _new_ops(
    node: onnx.NodeProto, domain: str, opsets: Mapping[str, int], inputs: Sequence[Value]
) -> list[type[OpRun]]:
    own = OVERRIDES.get((domain, node.op_type))
    if own and own.covers(opsets[domain]) and (own.when is None or own.when(*inputs)):
        return [own.op_class]
    # onnx runs some operators as their function bodies, where the overrides must apply too.
    has_body = "" in opsets and _may_have_a_body(node.op_type, domain, opsets[domain])
    return _unconditional_overrides(opsets[""]) if has_body else []


@cache
def _may_have_a_body(op_type: str, domain: str, opset: int) -> bool:
    try:
        schema: Any = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return True
    return bool(schema.has_function or schema.has_context_dependent_function)


@cache
def _unconditional_overrides(opset: int) -> list[type[OpRun]]:
    return [o.op_class for o in OVERRIDES.values() if not o.domain and o.when is None and o.covers(opset)]


def _value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    """Some function bodies are built from the types of their inputs."""
    if not isinstance(value, np.ndarray):
        return onnx.ValueInfoProto(name=name)
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
