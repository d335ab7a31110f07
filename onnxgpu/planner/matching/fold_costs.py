"""Whether folding a norm saves time. The constants are microseconds, from whole models on a Hopper GPU."""

from __future__ import annotations

# With fewer, a norm's launch is short, and hides the next product's wait for its weights, which are twice as large.
FEWEST_FLOAT32_ROWS = 512

_LAUNCH, _FOLD = 1.4, 0.5
_CACHED_MEGABYTES = 12  # of a norm's input, beyond which it and its result no longer stay in L2
# For each megabyte of the norm's input, and of the results of the products that read it. A mean costs more.
_LAUNCH_RATE, _UNCACHED_RATE = 0.4, 0.35
_PRODUCER_RATES, _READER_RATES = (0.2, 0.35), (0.02, 0.075)


def saves_time(rows: int, width: int, result_width: int, itemsize: int, is_centred: bool) -> bool:
    """Returns whether a norm's own launch takes longer than what folding it adds to the epilogues beside it."""
    megabytes, result_megabytes = rows * width * itemsize / 1e6, rows * result_width * itemsize / 1e6
    launch = _LAUNCH + _LAUNCH_RATE * megabytes + _UNCACHED_RATE * max(0, megabytes - _CACHED_MEGABYTES)
    folded = _FOLD + _PRODUCER_RATES[is_centred] * megabytes + _READER_RATES[is_centred] * result_megabytes
    return folded < launch and (itemsize < 4 or rows >= FEWEST_FLOAT32_ROWS)
