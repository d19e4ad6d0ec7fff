"""Lets `python -m edge_tad` stand in for the command."""

from edge_tad.cli.app import main

main()
