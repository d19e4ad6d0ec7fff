"""Drives recordings through streams."""
