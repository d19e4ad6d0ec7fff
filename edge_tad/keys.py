"""Short, stable names for values."""

import hashlib


def key_of(value: object, digits: int = 32) -> str:
    """Hex digits that depend on the value's `repr` alone."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:digits]
