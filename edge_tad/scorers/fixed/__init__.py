"""The scorer for fixed cameras."""
