"""Which frames are scored: the first of each tenth of a second."""

PERIOD_NS = 100_000_000
PERIOD_S = PERIOD_NS / 1e9
# Containers round their timestamps, and 29.97 Hz runs late: a frame this early still opens the next slot.
_EARLY_NS = 8_000_000


def slot(since_start_ns: int) -> int:
    """The number of the tenth of a second that a frame belongs to."""
    return (since_start_ns + _EARLY_NS) // PERIOD_NS
