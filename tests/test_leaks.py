"""Short forms of `python -m tests.leaks`, on the host device: other tests share the GPU's free memory."""

from tests import leaks


def test_runs_leave_memory_level():
    assert leaks.is_level(leaks.growth_over_runs("host", 400))


def test_opening_and_closing_leaves_memory_level():
    assert leaks.is_level(leaks.growth_over_rounds("host", 4))


def test_a_planted_leak_is_seen():
    kept = []
    assert not leaks.is_level(leaks.growth_over_runs("host", 40, lambda: kept.extend([] for _ in range(500))))
