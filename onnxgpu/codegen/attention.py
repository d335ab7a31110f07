"""Fused attention as a primitive, and the score function that every back end's attention template takes.

The generated struct `Score` has the constants `ZEROES_EMPTY_ROWS`, `ZEROES_NAN` and `HAS_MASK` and these functions, in
which `n` counts vectors of `LANES` adjacent keys:

    ScoreValues fetch_scores(batch, m, n)    loads masks and biases
    apply(batch, m, n, products, scores)     turns a query's products with those keys into scores, in place
    unmasked(batch, m, product), scale()     multiplied, the score of a *clear* key, which no mask or bias changes

Without HAS_MASK, all keys are clear.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import Store, reads_in
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.product import OperandForm, Problem, Product
from onnxgpu.codegen.writer import Block
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import FALSE, TRUE, Expr, held
from onnxgpu.ir.sizes import product
from onnxgpu.ir.tensor import Index, Tensor, variables_for
from onnxgpu.ir.traverse import Substitution, rebuild, substitute

PRODUCTS = "products"  # the name of the placeholder for a query's product with a key
LARGEST_HEAD = 512
MOST_COLUMNS = 256  # of the values, whose sums a kernel holds in registers
RANGE_QUERIES = 16  # which divides the rows of every tile


class Attention(Product):
    """softmax(score) v, for q [*batch, m, d], k [*batch, d, n] and v [*batch, n, e].

    `others` are the score, written in `score_variables` and the placeholder PRODUCTS, and then any `key_range`.
    A row whose softmax is NaN gives zeros instead if all its scores are minus infinity and `zeroes_empty_rows` is set,
    or for any other cause if `zeroes_nan` is.
    """

    def __init__(
        self,
        operands: Sequence[Tensor],
        others: Sequence[Expr],
        form: OperandForm,
        zeroes_empty_rows: bool,
        zeroes_nan: bool,
    ) -> None:
        super().__init__(operands, None, 1, form, others=others)
        self.zeroes_empty_rows, self.zeroes_nan = zeroes_empty_rows, zeroes_nan
        self.score_count = product(operands[0].shape[:-1]) * operands[1].shape[-1]

    @property
    def key_range(self) -> tuple[Expr, ...]:
        """A query's first key and the end of its keys, if it has such bounds.

        Neither falls from one query to the next, and the range is empty only if `zeroes_empty_rows` is set.
        """
        return self.others[1:3]

    def contiguous_axes(self, operand: int) -> tuple[int, ...]:
        return (-2,) if operand == 1 else (-1,)


class MaskedAttention(Attention):
    """Attention whose key range comes from its mask. It is never empty, and is one for every RANGE_QUERIES queries.

    Two more of `others` bound keys that are clear for all of those queries.
    """


class DecodeAttention(Attention):
    """Attention for few queries. Its kernel computes the queries itself, so they need not be in memory."""


@dataclass(frozen=True)
class CacheWrite:
    """The new keys or values that attention stores before it reads the cache: one store at each point in the mask."""

    points: Index  # the batch axes, the new entry and the feature
    position: Expr  # of the entry among the keys
    store: Store
    mask: Expr


def score_variables(q: Tensor, k: Tensor) -> Index:
    """Returns the variables of a score: the batch axes, the query and the key."""
    return (*q.variables[:-1], *variables_for(k.extents[-1:], "key"))


def has_products(x: Expr) -> bool:
    """Returns whether a part of a score depends on the products of queries and keys."""
    return any(leaf.op == "held" for leaf in x.variables)


def has_mask(x: Expr, key: Expr) -> bool:
    """Returns whether anything in a score but the products differs from key to key."""
    if not has_products(x):
        return key in x.variables
    return x.op != "held" and any(has_mask(arg, key) for arg in x.args)


def without_mask(score: Expr, key: Expr) -> tuple[Expr, Expr]:
    """Returns a score that depends on the key only through the products, and the condition on which it is this one."""
    carriers = [x for x in score.args if has_products(x)] if score.op != "held" else []
    if len(carriers) == 1 and score.args[0] is not score.args[-1]:
        (carrier,), (inner, is_clear) = carriers, without_mask(carriers[0], key)
        if score.op == "where" and carrier is not score.args[0] and key in score.variables:
            return inner, is_clear & (score.args[0] if carrier is score.args[1] else scalar.apply("not", score.args[0]))
        if score.op == "add" or (score.op == "sub" and carrier is score.args[0]):
            term = score.args[carrier is score.args[0]]
            if key in term.variables or (term.is_const and term.attr == 0):
                return inner, is_clear & term.eq(0)
    if not carriers:
        return score, TRUE
    parts = [without_mask(x, key) if x in carriers else (x, FALSE if key in x.variables else TRUE) for x in score.args]
    return rebuild(score, tuple(x for x, _ in parts)), scalar.all_of(is_clear for _, is_clear in parts)


def _without_scale(score: Expr) -> tuple[Expr, float]:
    """Returns a score as an expression and a positive constant factor."""
    if score.op == "relabel":
        return _without_scale(score.args[0])
    if score.op in ("mul", "div"):
        inner, factor = score.args[::-1] if score.op == "mul" and score.args[0].is_const else score.args
        if factor.is_const and 1e-6 < factor.attr < 1e6:
            bare, scale = _without_scale(inner)
            return bare, scale * factor.attr if score.op == "mul" else scale / factor.attr
    return score, 1.0


class Score:
    """What turns the products of a query and a vector of adjacent keys into their scores."""

    def __init__(
        self, problem: Problem, score: Expr, most_lanes: int, first_key: Expr, may_overhang: bool = False
    ) -> None:
        """The template counts keys from `first_key`. With `may_overhang`, it ignores lanes beyond the last key."""
        q, k, _ = problem.product.operands
        most_lanes = min(most_lanes, widest(first_key, 1))
        dividing = min(most_lanes, widest(k.extents[-1], 1))
        for lanes in most_lanes if may_overhang else dividing, dividing:
            self.problem, self.lanes = problem, Lanes(lanes)
            self._vector, self._key = self.lanes.spread("n", k.extents[-1])
            position = (*problem.batch_position, problem.row, self._key + first_key)
            self.value = substitute(score, score_variables(q, k), position)
            self.reads = self.lanes.fetchable((self.value,))
            if self._reads_whole_vectors():
                break
        *rows, key = score_variables(q, k)
        unmasked, self.is_clear = without_mask(score, key)
        if self.is_clear is FALSE or not has_products(unmasked):
            unmasked, self.is_clear = held(PRODUCTS, problem.accumulator), FALSE
        self.unmasked, self.scale = _without_scale(substitute(unmasked, rows, position[:-1]))

    def _reads_whole_vectors(self) -> bool:
        """Returns whether the lanes differ in reads, each of them one access that cannot cross its buffer's end."""
        reads = [x for x in reads_in((self.value,)) if self.lanes.vary(x)]
        return bool(reads) and all(
            x in self.reads and algebra.content(x.attr.buffer.nbytes) % (self.lanes.count * x.attr.dtype.itemsize) == 0
            for x in reads
        )

    @property
    def has_mask(self) -> bool:
        return self.is_clear is not TRUE

    def registers(self, queries: int, keys: int) -> float:
        """Returns how many registers hold what it loads for so many queries and keys."""
        return sum(
            (self.lanes.packed_bytes(read) // 4)
            * (queries if self.problem.row in read.variables else 1)
            * (1 if read.variables.isdisjoint(self._key.variables) else keys / self.lanes.count)
            for read in self.reads
        )

    def periodic_reads(self, keys: int) -> list[int]:
        """Returns the numbers of the reads that repeat after so many keys, as a bias by an image's columns may."""
        later = Substitution(((self._vector, self._vector + keys // self.lanes.count),))
        return [i for i, x in enumerate(self.reads) if self._vector in x.variables and later(x) is x]

    @property
    def zeroed_rows(self) -> dict[str, bool]:
        """The constants that say which rows are zeroed."""
        attention = self.problem.product
        assert isinstance(attention, Attention)
        return {"ZEROES_EMPTY_ROWS": attention.zeroes_empty_rows, "ZEROES_NAN": attention.zeroes_nan}

    def write_functions(self, part: Block) -> None:
        where = "Index batch, Index m, Index n"
        fetched = self.lanes.define_fetch(part, "Score", where, self.reads)
        products = f"{cpp.value_type(self.problem.accumulator)}* products"
        header = f"DEVICE void apply({where}, {products}, const ScoreValues& scores)"
        with part.nested(header, {PRODUCTS: "products[{lane}]"}) as body:
            body.fetched.update(fetched)
            with self.lanes.loop(body, (self.value,)) as lane:
                lane.line(f"products[lane] = {lane.value(self.value)};")
        number = cpp.value_type(self.problem.accumulator)
        header = f"DEVICE {number} unmasked(Index batch, Index m, {number} product)"
        with part.nested(header, {PRODUCTS: "product"}) as body:
            body.line(f"return {body.value(self.unmasked)};")
        scale = part.value(scalar.const(self.scale, self.problem.accumulator))
        part.line(f"DEVICE {number} scale() {{ return {scale}; }}")
