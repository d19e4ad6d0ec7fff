"""The scorer for cameras on a moving vehicle."""
