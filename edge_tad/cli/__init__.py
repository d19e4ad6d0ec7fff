"""The `edge-tad` command."""
