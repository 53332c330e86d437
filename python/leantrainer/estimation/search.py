"""The largest size at which a peak stays within a capacity."""

from collections.abc import Callable

_MOST = 2**16
_USABLE_SHARE = 0.9  # the rest is lost to libraries' workspaces and the allocator's fragments


def usable(capacity: int) -> int:
    """What advice may count on, since a size at the very edge fails when it is tried."""
    return int(capacity * _USABLE_SHARE)


def largest_that_fits(
    peak_at: Callable[[int], int], capacity: int, start: int, most: int | None = None
) -> int:
    """0 if even 1 does not fit. Each call is a trace, so this follows the slope."""
    fits, fails = 0, min(most or _MOST, _MOST) + 1
    size, previous = min(start, fails - 1), None
    while True:
        peak = peak_at(size)
        fits, fails = (size, fails) if peak <= capacity else (fits, size)
        if fails - fits == 1:
            return fits
        guess = size * capacity // max(peak, 1)
        if previous and (slope := (peak - previous[1]) / (size - previous[0])) > 0:
            guess = size + int((capacity - peak) // slope)
        elif previous:  # the optimizer's step is the peak, whatever the size
            guess = (fits + fails) // 2 if fits else 1
        previous = size, peak
        size = min(max(guess, fits + 1), fails - 1, 16 * size)
