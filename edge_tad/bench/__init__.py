"""Latency of each stage."""
