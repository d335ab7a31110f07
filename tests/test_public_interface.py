from pathlib import Path

from tests import public_interface

PINNED = set(Path(public_interface.__file__).with_suffix(".txt").read_text().splitlines())


def test_nothing_public_is_lost():
    """Programs written against any release keep working, so the pinned list only grows."""
    assert sorted(PINNED.difference(public_interface.lines())) == []


def test_all_that_is_public_is_pinned():
    assert [line for line in public_interface.lines() if line not in PINNED] == []
