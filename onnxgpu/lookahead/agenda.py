"""Decides which run to plan for next: one of the likeliest among those that no segment admits yet."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from onnxgpu.ir import compiled
from onnxgpu.ir.expr import Expr, Number
from onnxgpu.ir.traverse import Evaluator, Values, walk
from onnxgpu.lookahead.catalogue import Heading
from onnxgpu.lookahead.probes import Probe
from onnxgpu.planner.history import InputHistory

MOST_REFUSALS = 16  # for one set of dimensions that change


@dataclass(eq=False)
class Walk:
    """A probe on its way through the segments that exist."""

    probe: Probe
    situation: str
    reasons: Sequence[str]  # of the graph breaks that the probe has values for
    values: dict[str, Number]
    path: tuple[Heading, ...] = ()
    is_over: bool = False
    tried: int = 0  # of the segments that can come next
    outcomes: list[Hashable] = field(default_factory=list)  # of the known guards at its depth

    @property
    def place(self) -> tuple[str, str]:
        return self.situation, self.path[-1].name if self.path else ""


class Agenda:
    """The probes that still lack a segment. Its choices depend on nothing but the order in which it is told things."""

    def __init__(self, headings: Iterable[Heading]) -> None:
        self._walks: list[Walk] = []
        self._names: set[str] = set()
        self._successors: defaultdict[tuple[str, str], list[Heading]] = defaultdict(list)
        self._depths = {"": 0}  # how many segments lead up to a successor, by the name of the last
        self._guards: defaultdict[tuple[str, int], dict[Expr, None]] = defaultdict(dict)
        self._tests: defaultdict[tuple[str, int], list[Callable[[Values], Hashable]]] = defaultdict(list)
        self._refusals: Counter[tuple[str, frozenset[str]]] = Counter()
        self.add_segments(headings)

    def add_probes(
        self, situation: str, sample_path: Sequence[Heading], reasons: Sequence[str], probes: Iterable[Probe]
    ) -> None:
        symbols = InputHistory(()).all_symbols
        for probe in probes:
            new = Walk(probe, situation, reasons, {**probe.reads, **symbols(probe.feeds)})
            if sample_path and _holds(sample_path[0].guards, new.values):  # the session has it, and would take it
                _enter(new, sample_path[0])
            self._walks.append(new)
        self._advance()

    def add_segments(self, headings: Iterable[Heading]) -> None:
        for heading in headings:
            if heading.name not in self._names:
                self._names.add(heading.name)
                self._successors[heading.situation, heading.previous].append(heading)
                self._depths[heading.name] = self._depths[heading.previous] + 1
                self._learn_guards((heading.situation, self._depths[heading.previous]), heading.guards)
        self._advance()

    def _learn_guards(self, level: tuple[str, int], guards: Sequence[Expr]) -> None:
        if new := tuple(x for x in guards if x not in self._guards[level]):
            self._guards[level].update(dict.fromkeys(new))
            self._tests[level].append(_outcomes_of(new))

    def refuse(self, refused: Walk, guards: tuple[Expr, ...] | None) -> None:
        """Gives up a probe whose sizes the model cannot take, and the others for which the same guards hold."""
        family, place = (refused.situation, refused.probe.free), refused.place
        self._refusals[family] += 1
        is_hopeless = self._refusals[family] >= MOST_REFUSALS
        for each in self._walks:
            if (each.situation, each.probe.free) == family:
                is_alike = guards is not None and each.place == place and _holds(guards, each.values)
                each.is_over = is_hopeless or is_alike or each is refused
        self._advance()

    def give_up(self) -> None:
        for each in self._walks:
            each.is_over = True
        self._walks = []

    def _advance(self) -> None:
        for each in self._walks:
            while not each.is_over and each.tried < len(candidates := self._successors[each.place]):
                heading, each.tried = candidates[each.tried], each.tried + 1
                # A plan with more symbols would serve too, but is slower than what the session would plan itself.
                if (each.path or heading.free == each.probe.free) and _holds(heading.guards, each.values):
                    _enter(each, heading)
        self._walks = [x for x in self._walks if not x.is_over]

    def choose(self, under_way: Iterable[Walk]) -> Walk | None:
        """Returns a probe of the likeliest region, apart from the regions of those that are being planned."""
        likelihoods: defaultdict[Hashable, float] = defaultdict(float)
        first: dict[Hashable, Walk] = {}
        for each in self._walks:
            first.setdefault(region := self._region(each), each)
            likelihoods[region] += each.probe.likelihood
        taken = set(map(self._region, under_way))
        best = max((x for x in likelihoods if x not in taken), key=likelihoods.__getitem__, default=None)
        return None if best is None else first[best]

    def _region(self, each: Walk) -> Hashable:
        """Returns a key that probes share if no known guard tells them apart, so that one plan may serve them all."""
        tests = self._tests[each.situation, len(each.path)]
        each.outcomes += [test(each.values) for test in tests[len(each.outcomes) :]]
        return each.place, each.probe.free, *each.outcomes


def _enter(each: Walk, heading: Heading) -> None:
    """Moves a probe past a segment. It ends with the model, at a call, or at a break that it has no values for."""
    depth = len(each.path)
    is_known = depth < len(each.reasons) and each.reasons[depth] == heading.reason
    each.is_over = not (heading.reason and is_known and heading.read_symbols <= each.values.keys())
    each.path, each.tried, each.outcomes = (*each.path, heading), 0, []
    if not each.is_over:
        evaluate = Evaluator(each.values)
        each.values.update([(name, evaluate(formula)) for name, formula in heading.formulas])


def _holds(guards: tuple[Expr, ...], values: Values) -> bool:
    try:
        return compiled.all_hold(guards)(values)
    except KeyError:  # a guard on a value that this probe does not read
        return False


def _outcomes_of(guards: tuple[Expr, ...]) -> Callable[[Values], Hashable]:
    """Returns a function that hashes which of the guards hold. A symbol that a probe lacks counts as 1."""
    evaluate, symbols = compiled.values_of(guards), [x.attr for x in walk(guards) if x.op == "symbol"]
    return lambda values: hash(evaluate({name: values.get(name, 1) for name in symbols}))
