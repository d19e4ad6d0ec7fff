"""Latency, throughput, memory and power, on this device."""
