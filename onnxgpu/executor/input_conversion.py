"""Checks what a caller passes to a session, and converts it to the values that a run takes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.devices.arrays import DeviceArray
from onnxgpu.devices.device import Device
from onnxgpu.devices.foreign import borrow
from onnxgpu.devices.views import ArrayView
from onnxgpu.errors import InputError, UsageError
from onnxgpu.executor.values import RunValue
from onnxgpu.feeds.check import check_names, check_shape, check_tensor, convert, inputs_by_name, is_optional
from onnxgpu.loader import Graph, ValueInfo


class InputConverter:
    """Turns a caller's arrays, lists and dicts into the values that the model declares."""

    def __init__(self, graph: Graph, device: Device, only_reads: bool = False) -> None:
        """Unless it `only_reads`, as a binding does not, it unseals the session's own arrays."""
        self._view_of = DeviceArray.readable if only_reads else operator.attrgetter("view")
        self._graph, self._device, self._inputs = graph, device, inputs_by_name(graph)
        self._required = {info.name for info in graph.inputs}
        self._absent = {info.name: None for info in graph.inputs if is_optional(info)}
        # The shape and type that last passed unchanged. Inputs that are declared alike, as a cache's are, share them.
        passed: dict[Any, list[Any]] = {}
        self._passed = {name: passed.setdefault((x.type, x.shape), [None, None]) for name, x in self._inputs.items()}

    def all_inputs(self, feeds: Mapping[str, Any]) -> dict[str, RunValue]:
        """The values of all inputs."""
        return self.some_inputs(self.completed(feeds))

    def completed(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the feeds after checking their names. An optional input that is left out is empty."""
        if not isinstance(feeds, dict):
            require_mapping("inputs", feeds)
        if feeds.keys() != self._required:
            check_names(feeds, self._graph)
            feeds = {**self._absent, **feeds}
        return feeds

    def some_inputs(self, feeds: Mapping[str, Any]) -> dict[str, RunValue]:
        """The values of the inputs that are given, in the model's order."""
        accepted: dict[str, RunValue] = {}
        for name, passed in self._passed.items():
            if name not in feeds:
                continue
            value = feeds[name]
            is_own = type(value) is DeviceArray and value.device is self._device
            if not is_own and type(value) is not np.ndarray:
                accepted[name] = self._value(info := self._inputs[name], value, info.type)
            elif value.dtype is passed[1]:
                if value.shape != passed[0]:
                    check_shape(self._inputs[name], value.shape)
                    passed[0] = value.shape
                accepted[name] = self._view_of(value) if is_own else value
            else:
                accepted[name] = self._value(info := self._inputs[name], value, info.type)
                if is_own or accepted[name] is value:
                    passed[:] = value.shape, value.dtype
        return accepted

    def numbers(self, value: Any) -> RunValue:
        """Converts an array of numbers that belongs to no input, for `Session.to_device`."""
        accepted = self._value(ValueInfo("array", None, None, ""), value, "")
        if isinstance(accepted, np.ndarray) and accepted.dtype == object:
            raise InputError("only arrays of numbers can stand on the device; pass strings to run as they are")
        return accepted

    def finish_reading(self, values: Iterable[Any]) -> None:
        """Waits for copies from another library's arrays, which it may change or free once the call returns."""
        for value in values:
            is_own = isinstance(value, DeviceArray) and value.device is self._device
            if not is_own and not isinstance(value, np.ndarray):
                self._device.synchronize()
                return

    def _value(self, info: ValueInfo, value: Any, declared: str) -> RunValue:
        container, _, inner = declared[:-1].partition("(")
        if container == "optional":
            return None if value is None else self._value(info, value, inner)
        if container == "seq":
            if not isinstance(value, list | tuple):
                raise InputError(f"input {info.name!r} is a {info.type}; give a list")
            # Exporters declare one item's shape at best.
            items = [self._value(replace(info, shape=None), item, inner) for item in value]
            return [item.copy() if isinstance(item, np.ndarray) else item for item in items]
        if container == "map":
            if not isinstance(value, Mapping):
                raise InputError(f"input {info.name!r} is a {info.type}; give a dict")
            return dict(zip(value, self._array(replace(info, shape=None), list(value.values())), strict=True))
        if type(value) is DeviceArray and value.device is self._device:
            check_tensor(info, value.element_type, value.shape)
            view: ArrayView = self._view_of(value)
            return view
        if value is None:
            raise InputError(f"input {info.name!r} is None, and the model needs a tensor")
        if (
            not isinstance(value, np.ndarray)
            and (borrowed := borrow(f"input {info.name!r}", value, self._device)) is not None
        ):
            check_tensor(info, borrowed.dtype, borrowed.shape)
            return borrowed
        return self._array(info, value)

    def _array(self, info: ValueInfo, value: Any) -> NDArray[Any]:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input {info.name!r} is not an array: {error}") from None
        is_empty_list = not array.size and not isinstance(value, np.ndarray)  # which NumPy takes for floats
        array = array.astype(info.dtype.numpy) if is_empty_list and info.dtype else convert(info, array)
        check_shape(info, array.shape)
        if array.dtype == object:
            return np.array([_text(info.name, item) for item in array.flat], object).reshape(array.shape)
        return array


def require_mapping(what: str, given: object) -> None:
    if not isinstance(given, Mapping):
        raise UsageError(f"{what} are given as a dict from names to arrays, not as a {type(given).__name__}")


def _text(name: str, item: object) -> str:
    if not isinstance(item, str | bytes):
        raise InputError(f"input {name!r} must hold strings, and holds a {type(item).__name__}")
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)
