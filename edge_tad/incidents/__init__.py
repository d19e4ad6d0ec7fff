"""Stopped vehicles and wrong-way drivers, against what a fixed camera has learned is normal for its view."""
