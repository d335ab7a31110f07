"""RNN, GRU and LSTM with all their options."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.elementwise import ACTIVATIONS, named_activation
from onnxgpu.validation.reference.overrides.quantization import dynamic_quantize_matmul
from onnxgpu.validation.reference.registry import microsoft, override

_REASON = "onnx.reference ignores sequence_lens, clip, activations and input_forget"

_Activation = Callable[[Array], Array]
# (direction, values) -> their product with that direction's weights
_Product = Callable[[int, Array], Array]
# (direction, activations, projected input, states) -> the next states, the hidden one first
_Cell = Callable[[int, Sequence[_Activation], Array, Sequence[Array]], Sequence[Array]]


@override("RNN", _REASON)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    clip: float = np.inf,
    **options: Any,
) -> tuple[Array, ...]:
    biases = _biases(bias, r.shape[:2], x).sum(axis=1)

    def cell(d: int, functions: Sequence[_Activation], projected: Array, states: Sequence[Array]) -> Sequence[Array]:
        return [functions[0](np.clip(projected + states[0] @ r[d].T + biases[d], -clip, clip))]

    return _unroll(x, lambda d, v: v @ w[d].T, cell, lengths, [initial_h], r.shape[2], ["Tanh"], **options)


@override("GRU", _REASON)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    clip: float = np.inf,
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[Array, ...]:
    width = r.shape[2]
    biases = _biases(bias, r.shape[:2], x)

    def cell(d: int, functions: Sequence[_Activation], projected: Array, states: Sequence[Array]) -> Sequence[Array]:
        (f, g), (h,) = functions, states
        x_gates, x_new = np.split(projected + biases[d, 0], [2 * width], axis=1)
        r_gates, r_new = np.split(r[d], [2 * width])
        b_gates, b_new = np.split(biases[d, 1], [2 * width])
        update, reset = np.split(f(np.clip(x_gates + h @ r_gates.T + b_gates, -clip, clip)), 2, axis=1)
        recalled = reset * (h @ r_new.T + b_new) if linear_before_reset else (reset * h) @ r_new.T + b_new
        return [(1 - update) * g(np.clip(x_new + recalled, -clip, clip)) + update * h]

    return _unroll(x, lambda d, v: v @ w[d].T, cell, lengths, [initial_h], width, ["Sigmoid", "Tanh"], **options)


@override("LSTM", _REASON)
def lstm(x: Array, w: Array, r: Array, *rest: Array | None, **options: Any) -> tuple[Array, ...]:
    return _lstm(x, lambda d, v: v @ w[d].T, lambda d, v: v @ r[d].T, (len(r), r.shape[2]), *rest, **options)


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *operands: Any, **options: Any) -> tuple[Array, ...]:
    *rest, w_scale, w_zero, r_scale, r_zero = operands
    return _lstm(
        x,
        lambda d, v: dynamic_quantize_matmul(v, w[d], w_scale[d, ...], w_zero[d, ...]),
        lambda d, v: dynamic_quantize_matmul(v, r[d], r_scale[d, ...], r_zero[d, ...]),
        (len(r), r.shape[1]),
        *rest,
        **options,
    )


def _lstm(
    x: Array,
    input_product: _Product,
    hidden_product: _Product,
    directions_and_width: tuple[int, int],
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    clip: float = np.inf,
    input_forget: int = 0,
    **options: Any,
) -> tuple[Array, ...]:
    directions, width = directions_and_width
    biases = _biases(bias, (directions, 4 * width), x).sum(axis=1)

    def cell(d: int, functions: Sequence[_Activation], projected: Array, states: Sequence[Array]) -> Sequence[Array]:
        (f, g, squash), (h, c) = functions, states

        def gate(total: Array, peephole: int, seen: Array) -> Array:
            if peepholes is not None:
                total = total + peepholes[d].reshape(3, width)[peephole] * seen
            return f(np.clip(total, -clip, clip))

        to_input, to_output, to_forget, to_cell = np.split(projected + hidden_product(d, h) + biases[d], 4, axis=1)
        admitted = gate(to_input, 0, c)
        kept = 1 - admitted if input_forget else gate(to_forget, 2, c)
        c = kept * c + admitted * g(np.clip(to_cell, -clip, clip))
        return gate(to_output, 1, c) * squash(c), c

    return _unroll(
        x, input_product, cell, lengths, [initial_h, initial_c], width, ["Sigmoid", "Tanh", "Tanh"], **options
    )


def _biases(bias: Array | None, shape: Sequence[int], like: Array) -> Array:
    """As [direction, input or hidden, gate]."""
    directions, gates = shape
    return np.zeros((directions, 2, gates), like.dtype) if bias is None else bias.reshape(directions, 2, gates)


def _bound_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[_Activation]:
    """Only the activations that have an alpha or a beta consume one."""
    supplies = iter(alphas), iter(betas)
    counts = [len(ACTIVATIONS[name.lower()][1]) if name.lower() in ACTIVATIONS else 0 for name in names]
    return [
        named_activation(name, *(next(supply, None) for supply in supplies[:count]))
        for name, count in zip(names, counts, strict=True)
    ]


def _unroll(
    x: Array,
    input_product: _Product,
    cell: _Cell,
    lengths: Array | None,
    initial: Sequence[Array | None],
    width: int,
    default_activations: list[str],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    if hidden_size not in (None, width):
        raise ValueError(f"hidden_size is {hidden_size}, but the weights are for {width}")
    if layout:
        x, initial = x.swapaxes(0, 1), [None if state is None else state.swapaxes(0, 1) for state in initial]
    steps, batch = x.shape[:2]
    lengths = np.full(batch, steps) if lengths is None else lengths
    if ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must lie between 0 and {steps}")
    orders = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    functions = _bound_activations(activations or default_activations * 2, activation_alpha, activation_beta)
    arity = len(default_activations)

    y = np.zeros((steps, len(orders), batch, width), x.dtype)
    states = [np.zeros(y.shape[1:], x.dtype) if state is None else state.copy() for state in initial]
    for d, order in enumerate(orders):
        projected = input_product(d, x)
        for step in range(lengths.max(initial=0)):
            rows = np.flatnonzero(step < lengths)
            times = step if order > 0 else lengths[rows] - 1 - step
            own = functions[d * arity : (d + 1) * arity]
            results = cell(d, own, projected[times, rows], [state[d, rows] for state in states])
            y[times, d, rows] = results[0]
            for state, result in zip(states, results, strict=True):
                state[d, rows] = result
    for state in states:
        state[:, lengths == 0] = 0  # the standard is silent; this follows ONNX Runtime
    return (y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)) if layout else (y, *states)
