"""From frames to the evidence that a crash is happening."""
