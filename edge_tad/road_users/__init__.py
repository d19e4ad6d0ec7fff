"""Finds vehicles and people in a frame."""
