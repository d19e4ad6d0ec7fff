"""How a long job says how far it is."""

from collections.abc import Callable

# Takes the name of a stage, and the share of that stage that is done.
OnProgress = Callable[[str, float], None]


def silently(stage: str, done: float) -> None:
    pass
