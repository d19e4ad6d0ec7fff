"""Takes a few of many things, evenly."""

from typing import Any, TypeVar

from edge_tad.arrays import Array

Items = TypeVar("Items", list[Any], Array)


def spread(items: Items, most: int) -> Items:
    """At most `most` of `items`, which may not be empty, at even steps from the first."""
    return items[:: -(-len(items) // most)]
