"""Where commands print: results on standard output, progress and complaints on standard error."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from edge_tad.outputs.terminal import printable

_UNFOLDED = 10_000  # columns, so that a table in a pipe or a log keeps each row on one line


def results() -> Console:
    return Console(width=None if sys.stdout.isatty() else _UNFOLDED, highlight=False)


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(
        *columns,
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
        refresh_per_second=4,
    )


def complain(problem: object) -> None:
    print(f"edge-tad: {printable(problem)}", file=sys.stderr)
