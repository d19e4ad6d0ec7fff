"""Fits and trains every network. Needs the `train` extra."""
