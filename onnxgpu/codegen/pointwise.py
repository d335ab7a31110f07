"""Maps: one thread for each vector of elements, in the order of the first output's memory."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.group import CodegenContext, Store, reads_in, with_last
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import ZERO, Expr, index, variable
from onnxgpu.ir.sizes import unflatten, volume
from onnxgpu.ir.tensor import Index
from onnxgpu.ir.traverse import Substitution, touches_memory, walk
from onnxgpu.plan.data import Launch

THREADS = 256
MOST_ALTERNATING_ROWS = 16
FEWEST_READS_OF_PIECES = 4
SECTOR_BYTES = 32
RESIDENT_THREADS = 2048  # of a multiprocessor
SHORTEST_TRANSPOSED_ROW = 32


def in_order(variables: Index, offset: Expr) -> Substitution:
    """Returns the substitution of a flat offset's digits for the variables."""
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


def _interleaved(order: Index, across: Expr, run: int, element: Expr) -> Substitution:
    """Returns a transpose's order: a short run along the output's axis, and then along the input's axis `across`.

    Both sides then use whole sectors, with no trip through shared memory.
    """
    *outer, along = (x for x in order if x is not across)
    extents = [*(x.extent for x in outer), along.extent // run, across.extent, index(run)]
    *digits, runs, position, within = unflatten(element, extents)
    return Substitution(zip((*outer, along, across), (*digits, runs * run + within, position), strict=True))


def _alternates_rows(along: Expr, offset: Expr) -> bool:
    """Returns whether the variable alternates among a few contiguous rows, as when planes become pixels."""
    return any(
        abs(step) == 1
        and term.op == "floordiv"
        and term.args[0] is along
        and term.args[1].high <= MOST_ALTERNATING_ROWS
        for term, step in algebra.terms_of(offset).items()
    )


@dataclass(frozen=True)
class _Piece:
    """Stores in terms of the variable `item` and the lanes."""

    item: Expr
    lanes: Lanes
    stores: Sequence[Store]


def _along_the_input(order: Index, across: Expr, main: Expr, stores: Sequence[Store]) -> _Piece | None:
    """Returns a transpose whose output's rows are not whole vectors, if the input's are.

    A thread loads a vector along the input's axis `across`, and adjacent threads store adjacent elements.
    """
    *outer, along = (x for x in order if x is not across)
    lanes = Lanes(widest(across.extent, main.attr.dtype.itemsize))
    extents = [*(x.extent for x in outer), lanes.spread("vector", across.extent)[0].extent, along.extent]
    item = variable("item", volume(extents))
    *digits, vector, position = unflatten(item, extents)
    at = (*digits, position, vector * lanes.count + lanes.variable)
    place = Substitution(zip((*outer, along, across), at, strict=True))
    is_wide = lanes.count >= 4 and lanes.access(place(main)) is not None
    return _Piece(item, lanes, [store.placed(place) for store in stores]) if is_wide else None


def _checks_in_turn(context: CodegenContext, total: Expr, piece: _Piece) -> bool:
    """Returns whether a small map checks an index in each lane. No load passes a check, so its lanes take turns."""
    is_small = context.guess(total) <= RESIDENT_THREADS * context.options.target.multiprocessors
    return is_small and any(x.op == "checked" for x in walk((store.value for store in piece.stores), piece.lanes.vary))


def _arranged(context: CodegenContext, variables: Index, stores: Sequence[Store]) -> _Piece:
    order = with_last(variables, next(iter(context.by_stride(variables, stores[0].offset)), None))
    order = tuple(x for x in order if not x.is_const)
    total = volume(x.extent for x in order)
    main = context.main_read(store.value for store in stores)
    storages = [store.storage for store in stores] + ([] if main is None else [main.attr])
    read_order = [] if main is None else context.by_stride(order, main.args[1], is_rough=True)
    is_transpose = bool(read_order) and order[-1] in read_order[1:] and context.guess(read_order[0].extent) >= 8
    is_transpose = is_transpose and main is not None and not _alternates_rows(order[-1], main.args[1])
    most = widest(total, min(storage.dtype.itemsize for storage in storages))
    is_ragged = algebra.content(order[-1].extent) % max(most, 4) != 0 if is_transpose else False
    is_long = is_ragged and context.guess(order[-1].extent) >= SHORTEST_TRANSPOSED_ROW
    if is_long and main is not None and (turned := _along_the_input(order, read_order[0], main, stores)):
        return turned
    for count in (most >> halvings for halvings in range(most.bit_length())):
        lanes = Lanes(count)
        item, element = lanes.spread("item", total)
        run = math.gcd(algebra.content(order[-1].extent), 4 * max(count, 4)) if is_transpose else 0
        has_runs = run >= max(count, 4)
        place = _interleaved(order, read_order[0], run, element) if has_runs else in_order(order, element)
        piece = _Piece(item, lanes, [store.placed(place) for store in stores])
        if lanes.start_of(piece.stores[0].offset) is not None and not _checks_in_turn(context, total, piece):
            break
    return piece


def _seams(variables: Index, stores: Sequence[Store]) -> tuple[Expr, list[int]] | None:
    """Returns the variable along which the values choose most often among sources, as a Concat's do, and where."""
    found: defaultdict[Expr, set[int]] = defaultdict(set)
    for x in walk((store.value for store in stores), touches_memory):
        if x.op == "where" and x.args[0].op == "nonnegative" and x.args[1].reads and x.args[2].reads:
            for axis in x.args[0].variables.intersection(variables):
                if (last := x.args[0].args[0] + axis).is_const and axis.extent.is_const:
                    found[axis].add(last.attr + 1)
    best = max((x for x in variables if x in found), key=lambda x: len(found[x]), default=None)
    return None if best is None else (best, [0, *sorted(found[best]), best.extent.attr])


def _between_seams(axis: Expr, seams: Sequence[int], stores: Sequence[Store]) -> Iterator[tuple[Expr, Sequence[Store]]]:
    """Yields each stretch's variable, and the stores in its terms. Halving spares each the whole expression."""
    if len(seams) == 2:
        yield axis, stores
        return
    for half in seams[: len(seams) // 2 + 1], seams[len(seams) // 2 :]:
        part = variable(axis.attr, index(half[-1] - half[0]))
        place = Substitution([(axis, part + half[0])])
        yield from _between_seams(part, [x - half[0] for x in half], [store.placed(place) for store in stores])


def _pieces(context: CodegenContext, variables: Index, stores: Sequence[Store]) -> list[_Piece]:
    """A thread evaluates both sides of every choice. So if there are many, each source gets blocks of its own."""
    whole = _arranged(context, variables, stores)
    if len(reads_in(store.value for store in stores)) < FEWEST_READS_OF_PIECES or not (
        found := _seams(variables, stores)
    ):
        return [whole]
    axis, seams = found
    shortest = min(stop - start for start, stop in itertools.pairwise(seams))
    is_innermost = [axis] == context.by_stride(variables, stores[0].offset)[:1]
    if is_innermost and shortest * stores[0].storage.dtype.itemsize < SECTOR_BYTES:
        return [whole]
    pieces = [
        _arranged(context, tuple(part if x is axis else x for x in variables), placed)
        for part, placed in _between_seams(axis, seams, stores)
    ]
    return pieces if all(x.lanes.count >= whole.lanes.count for x in pieces) else [whole]


def emit(context: CodegenContext, variables: Index, stores: Sequence[Store]) -> Launch:
    """Returns the launch that makes these stores for all values of the variables."""
    writer, pieces, blocks = KernelWriter(context), _pieces(context, variables, stores), ZERO
    with writer.text.nested(f"KERNEL({THREADS}, 1)") as body:
        if len(pieces) == 1:
            begin_items(body, pieces[0].item.extent)
            pieces[0].lanes.store(body, pieces[0].stores)
            blocks = blocks_for(pieces[0].item.extent, THREADS)
        else:
            body.line("const Sizes s(p);")
            body.line("let_successor_start();")
            body.line("wait_for_inputs();")
            for piece in pieces:
                first, blocks = blocks, blocks + blocks_for(piece.item.extent, THREADS)
                with body.nested(f"if (Index(blockIdx.x) < {body.value(blocks)})") as branch:
                    branch.line(
                        f"const Index item = (Index(blockIdx.x) - {branch.value(first)}) * {THREADS} + threadIdx.x;"
                    )
                    branch.line(f"if (item >= {branch.value(piece.item.extent)}) return;")
                    piece.lanes.store(branch, piece.stores)
                    branch.line("return;")
    total, reads = context.guess(volume(x.extent for x in variables)), len(reads_in(store.value for store in stores))
    detail = f"{total} elements from {reads} reads" + f", in {len(pieces)} pieces" * (len(pieces) > 1)
    return writer.launch("map", blocks, THREADS, detail=detail)
