"""Random index arithmetic, worked out both by the simplifier and by Python's integers. It compiles nothing."""

import operator
import random
from dataclasses import dataclass

from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import Expr, index, symbol, variable
from onnxgpu.ir.traverse import Evaluator

POINTS = 24
_SIZES = (2, 2, 3, 4, 5, 6, 8, 12)


@dataclass(frozen=True)
class Term:
    expression: Expr
    values: tuple  # at each point
    text: str

    def apply(self, function, *others, on_integers=None):
        terms = (self, *others)
        values = tuple(map(on_integers or function, *(term.values for term in terms)))
        text = f"{function.__name__}({', '.join(term.text[:200] for term in terms)})"
        return Term(function(*(term.expression for term in terms)), values, text)


class _AtPoint(Evaluator):
    def __init__(self, point):
        super().__init__(point)
        self.point = point

    def __call__(self, x):
        return self.point[x.attr] if x.op == "var" else super().__call__(x)


class Arithmetic:
    """Builds as views do: positions are flattened, split by other sizes, shifted, clamped and compared."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.points = [{} for _ in range(POINTS)]
        self.terms = []
        self.symbols = [self._symbol(name) for name in "nm"[: self.random.randint(0, 2)]]

    def first_error(self):
        extents = [self._size() for _ in range(self.random.randint(1, 4))]
        position = [self._variable(f"i{axis}", extent) for axis, extent in enumerate(extents)]
        for _ in range(self.random.randint(2, 7)):
            position, extents = self.random.choice([self._reshaped, self._reshaped, self._moved])(position, extents)
        for term in self.terms:
            x = term.expression
            for point, wanted in zip(self.points, term.values, strict=True):
                if (got := _AtPoint(point)(x)) != wanted or not x.low <= got <= x.high:
                    return f"{term.text} is {wanted} at {point}, but {x} is {got}, within {x.low}..{x.high}"
        return None

    def _reshaped(self, position, extents):
        axes = self.random.sample(range(len(position)), len(position))
        start = self.random.randrange(len(axes))
        offset, volume = self._number(0), self._number(1)
        for axis in axes[start:]:
            offset = self._do(operator.add, self._do(operator.mul, offset, extents[axis]), position[axis])
            volume = self._do(operator.mul, volume, extents[axis])
        position, kept = [position[axis] for axis in axes[:start]], [extents[axis] for axis in axes[:start]]
        for _ in range(self.random.randint(0, 2)):
            size = self.random.choice([*extents, self._size()])
            position.append(self._do(operator.mod, offset, size))
            kept.append(size)
            offset = self._do(operator.floordiv, offset, size)
            spare = self._do(operator.add, volume, self._do(operator.sub, size, self._number(1)))
            volume = self._as_size(self._do(operator.floordiv, spare, size))
        return [*position, offset], [*kept, volume]

    def _moved(self, position, extents):
        axis = self.random.randrange(len(position))
        at, size = position[axis], extents[axis]
        if self.random.random() < 0.3:
            at = self._do(operator.sub, self._do(operator.sub, size, self._number(1)), at)
        at = self._do(operator.mul, at, self._number(self.random.choice([1, 1, 2, 3])))
        shift = self.random.choice([self._number(self.random.randint(-4, 4)), self._size(), *position])
        at = self._do(self.random.choice([operator.add, operator.sub]), at, shift)
        inside = self._do(operator.and_, self._do(operator.ge, at, self._number(0)), self._do(operator.lt, at, size))
        self._do(Expr.eq, at, self.random.choice(position), on_integers=operator.eq)
        at = self.random.choice(
            [
                lambda: at,
                lambda: self._do(operator.mod, at, size),
                lambda: self._do(scalar.maximum, at, self._number(0), on_integers=max),
                lambda: self._do(scalar.minimum, at, size, on_integers=min),
                lambda: self._do(operator.abs, at),
                lambda: self._do(scalar.where, inside, at, shift, on_integers=lambda c, a, b: a if c else b),
            ]
        )()
        return [*position[:axis], at, *position[axis + 1 :]], extents

    def _do(self, function, first, *others, on_integers=None):
        self.terms.append(first.apply(function, *others, on_integers=on_integers))
        return self.terms[-1]

    def _number(self, value):
        return Term(index(value), (value,) * POINTS, str(value))

    def _size(self):
        number = self._number(self.random.choice(_SIZES))
        if not self.symbols or self.random.random() < 0.5:
            return number
        free = self.random.choice(self.symbols)
        function = self.random.choice([None, operator.mul, operator.add])
        return (
            self._as_size(self._do(function, free, self.random.choice([number, *self.symbols]))) if function else free
        )

    def _as_size(self, term):
        return Term(algebra.wrap(term.expression, positive=True), term.values, term.text)

    def _symbol(self, name):
        return self._named(name, symbol(name, low=1), [self.random.choice((1, 7, *_SIZES)) for _ in self.points])

    def _variable(self, name, extent):
        values = [self.random.choice([0, size - 1, self.random.randrange(size)]) for size in extent.values]
        return self._named(name, variable(name, extent.expression), values)

    def _named(self, name, expression, values):
        for point, value in zip(self.points, values, strict=True):
            point[name] = value
        return Term(expression, tuple(values), name)
