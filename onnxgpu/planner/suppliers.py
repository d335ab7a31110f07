"""What supplies a planner with plans that were made elsewhere: a bundle, and the background."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from onnxgpu.ir.traverse import Values
from onnxgpu.plan.data import Segment
from onnxgpu.planner.lowering.feed import Feed


class Plan(NamedTuple):
    """A first segment with its successors, apart from the planner that made it."""

    situation: str  # which body, if any, and the names, types and ranks of the inputs
    is_specialised: bool
    read_inputs: frozenset[str]  # whose values the guards may ask for
    first: Segment


class Shelf(Protocol):
    """The plans that came with the model, in a bundle."""

    def __iter__(self) -> Iterator[Plan]: ...

    def take(self, situation: str, is_specialised: bool, values: Values) -> list[Plan]:
        """The plans to adopt, of which the last admits these values; or none."""


class Lookahead(Protocol):
    """What plans for sizes that no run has brought yet."""

    @property
    def is_open(self) -> bool:
        """Whether it has neither failed nor been closed."""

    @property
    def plans_whole_runs(self) -> bool:
        """Whether it is open, and the model has no call, past which it could not plan."""

    def free_symbols(self, feeds: Mapping[str, Feed]) -> frozenset[str]:
        """The symbols that change with the dimensions that the model declares free."""

    def expect(
        self,
        situation: str,
        feeds: Mapping[str, Feed],
        free: frozenset[str],
        path: Sequence[Segment],
        values: Values,
        reasons: Sequence[str],
        is_deferred: bool,
    ) -> None:
        """Starts planning after `path`: for sizes around those of a run, or for its very sizes if it `is_deferred`.

        Of a run that is over, there are the values that it read and the reasons for which its segments ended.
        """

    def take(
        self, situation: str, is_general: bool, path: Sequence[Segment], values: Values, known: Sequence[Segment]
    ) -> tuple[Segment, frozenset[str]] | None:
        """A segment after `path`, not among those `known`, that admits the values; and the inputs that it has read."""
