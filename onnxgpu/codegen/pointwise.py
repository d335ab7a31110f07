"""Maps: one thread for each vector of elements, in the order of the first output's memory."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen.group import Context, Store, reads_in, with_last
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import unflatten, volume
from onnxgpu.ir.tensor import Index
from onnxgpu.ir.traverse import Substitution
from onnxgpu.plan.data import Launch

THREADS = 256


def in_order(variables: Index, offset: Expr) -> Substitution:
    """Puts the digits of one flat offset in place of the variables."""
    return Substitution(zip(variables, unflatten(offset, [x.extent for x in variables]), strict=True))


def blocks_for(items: Expr, per_block: int) -> Expr:
    return (items + (per_block - 1)) // per_block


def begin_items(body: Block, items: Expr) -> None:
    """Gives each thread its `item`, and retires those past the end."""
    body.line("const Sizes s(p);")
    body.line("let_successor_start();")
    body.line(f"const Index item = Index(blockIdx.x) * {THREADS} + threadIdx.x;")
    body.line("wait_for_inputs();")
    body.line(f"if (item >= {body.value(items)}) return;")


def emit(context: Context, variables: Index, stores: Sequence[Store]) -> Launch:
    order = with_last(variables, next(iter(context.by_stride(variables, stores[0].offset)), None))
    total = volume(x.extent for x in order)
    main = context.main_read(store.value for store in stores)
    storages = [store.storage for store in stores] + ([] if main is None else [main.attr])
    for count in dict.fromkeys((widest(total, min(storage.dtype.itemsize for storage in storages)), 1)):
        lanes = Lanes(count)
        item, element = lanes.spread("item", total)
        place = in_order(order, element)
        placed = [store.placed(place) for store in stores]
        if lanes.start_of(placed[0].offset) is not None:
            break

    writer = KernelWriter(context)
    with writer.text.nested(f"KERNEL({THREADS}, 1)") as body:
        begin_items(body, item.extent)
        lanes.store(body, placed)
    detail = f"{context.guess(total)} elements from {len(reads_in(store.value for store in stores))} reads"
    return writer.launch("map", blocks_for(item.extent, THREADS), THREADS, detail=detail)
