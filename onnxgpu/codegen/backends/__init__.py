"""The back ends, which generate GEMM and attention kernels. Each folder here is one (docs/backends.md)."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

from onnxgpu.codegen.attention import Attention, CacheWrite, DecodeAttention
from onnxgpu.codegen.backends.interface import Backend, Generator
from onnxgpu.codegen.group import CodegenContext, Store
from onnxgpu.codegen.packed_weights import FewRowsProduct, PackedProduct
from onnxgpu.codegen.product import Problem, Product, typical
from onnxgpu.errors import UsageError
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import volume
from onnxgpu.ir.tensor import Conv, MatMul
from onnxgpu.plan.data import Launch
from onnxgpu.plan.options import HOST, Options, Target, host_targets

# For each element of an operand: the multiplications on which a slower back end loses as much as copying it takes.
_TERMS_FOR_A_COPY = 512

_emulated: list[Backend] = []


@functools.cache
def _discovered() -> dict[str, Backend]:
    folders = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    found = [importlib.import_module(f"{__name__}.{name}").BACKEND(name) for name in folders]
    return {backend.name: backend for backend in sorted(found, key=lambda backend: backend.rank)}


def tiers() -> tuple[str, ...]:
    """Returns the names of all back ends, the lowest rank first."""
    return tuple(_discovered())


def named(tier: str) -> Backend:
    if tier not in tiers():
        raise UsageError(f"unknown tier {tier!r}; choose from {', '.join(tiers())}")
    return _discovered()[tier]


def usable(target: Target, limit: str | None = None) -> list[Backend]:
    """Returns the back ends that run on a target, the highest rank first, and none above the tier `limit`."""
    return [
        backend
        for backend in reversed(_discovered().values())
        if (limit is None or backend.rank <= named(limit).rank)
        and (backend.runs_on(target) or (target.arch == HOST.arch and backend in _emulated))
    ]


def best(options: Options) -> Backend:
    """Returns the back end that products are offered to first."""
    return usable(options.target, options.tier_limit)[0]


@contextlib.contextmanager
def emulating(tier: str) -> Iterator[None]:
    """Lets the host device use a back end's kernels meanwhile, for tests that have no GPU."""
    backend = named(tier)
    if not backend.runs_on(HOST) and not backend.is_emulated_on_host:
        raise UsageError(f"the host device cannot emulate the {tier} tier")
    _emulated.append(backend)
    host_targets.append(backend.emulated_target or host_targets[-1])
    try:
        yield
    finally:
        _emulated.remove(backend)
        host_targets.pop()


def candidates(element: DType | None, options: Options) -> list[Backend]:
    """Returns the back ends that multiply this type on tensor cores, and then those that take any. None is no type."""
    backends = usable(options.target, options.tier_limit)
    return [x for x in backends if x.multiplies(element, options.target) or not x.uses_tensor_cores]


def choose(primitive: MatMul | Conv, element: DType | None, options: Options, remarks: list[str]) -> Backend:
    """Returns the first of the candidates that has no obstacle to a product, and remarks on those that have one."""
    backend, *others = candidates(element, options)
    for fallback in others:
        if element is None or (obstacle := backend.obstacle(primitive, element)) is None:
            break
        remarks.append(f"{primitive.outputs[0].origin}: {fallback.name} instead of {backend.name}, as {obstacle}")
        backend = fallback
    return backend


def _generator_of(backend: Backend, product: Product) -> type[Generator[Any]]:
    if isinstance(product, DecodeAttention) and backend.decode is not None:
        return backend.decode
    if isinstance(product, PackedProduct):
        generator = backend.few_rows if isinstance(product, FewRowsProduct) else backend.encoded_gemm
        assert generator is not None
        return generator
    return backend.attention if isinstance(product, Attention) else backend.gemm


def can_read(product: Product, operand: int, read: Expr) -> bool:
    """Returns whether the product's kernel can take this operand where it stands, with no copy."""
    return _generator_of(named(product.tier), product).can_read(product, operand, read)


def sparing_copies(context: CodegenContext, product: Product, operands: Sequence[Expr]) -> Product:
    """Returns a product of little arithmetic for the next back end, if only that reads its operands in place."""
    copied = [x for i, x in enumerate(product.operands) if not can_read(product, i, operands[i])]
    if type(product) is not Product or product.window is not None or all(x.is_constant for x in copied):
        return product
    problem = Problem(product, product.outputs[0])
    terms = context.guess(problem.batches * problem.columns * problem.k) * typical(context, problem.rows)
    if terms > _TERMS_FOR_A_COPY * sum(context.guess(volume(x.extents)) for x in copied):
        return product
    lower = (x for x in candidates(product.element, context.options) if x.rank < named(product.tier).rank)
    others = (product.on_tier(x.name) for x in lower if x.uses_tensor_cores and problem.lanes <= x.most_lanes)
    moved = next(others, product)
    return moved if all(can_read(moved, i, operands[i]) for i in range(len(product.operands))) else product


def splits(context: CodegenContext, problem: Problem) -> int:
    """Returns into how many parts the product's kernel wants K split."""
    return _generator_of(named(problem.product.tier), problem.product).splits(context, problem)


def cycles(
    context: CodegenContext, problem: Problem, operands: Sequence[Expr], stores: Sequence[Store]
) -> float | None:
    """Returns an estimate of a product's time on its own back end, if that has one."""
    generator = _generator_of(named(problem.product.tier), problem.product)(context, problem, operands, stores)
    return next(map(generator.cycles, generator.tiles()), None)


def emit(context: CodegenContext, problem: Problem, operands: Sequence[Expr], stores: Sequence[Store]) -> Launch:
    """Returns the launch of a product or of attention. With tuning, its variants have the next best tiles."""
    product = problem.product
    lower = [x for x in candidates(product.element, context.options) if x.rank < named(product.tier).rank]
    generators = (_generator_of(x, product)(context, problem, operands, stores) for x in (named(product.tier), *lower))
    generator, tiles = next((each, tiles) for each in generators if (tiles := each.tiles()))
    launch = generator.launch(tiles[0])
    if context.options.tune:
        launch.variants = tuple(map(generator.launch, tiles[1 : generator.tuned_tiles]))
        if generator.tuned_fallbacks and (fallback := next(generators, None)):
            launch.variants += tuple(map(fallback.launch, fallback.tiles()[: generator.tuned_fallbacks]))
    return launch


def emit_decode(
    context: CodegenContext,
    problem: Problem,
    operands: Sequence[Expr],
    stores: Sequence[Store],
    writes: Sequence[CacheWrite | None],
) -> list[Launch]:
    """Returns the launches of attention for few queries, which also make the writes to its keys and its values."""
    decode = named(problem.product.tier).decode
    assert decode is not None
    generator = decode(context, problem, operands, stores)
    generator.cache_writes, tile = writes, generator.tiles()[0]
    return list(filter(None, (generator.launch(tile), generator.merge(tile))))
