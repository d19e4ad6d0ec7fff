"""From evidence to a calibrated score, and from scores to events."""
