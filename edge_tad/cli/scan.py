"""The `scan` command."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from edge_tad.cli.screen import complain, progress_bar, results
from edge_tad.events import Event
from edge_tad.outputs.json_lines import write_line
from edge_tad.outputs.terminal import printable, show_events
from edge_tad.pipeline.models import Models
from edge_tad.pipeline.scan import scan_path
from edge_tad.video.finding import find_recordings


def run_scan(inputs: Sequence[Path], models: Models, camera: str, fps: float, out: Path | None, json: bool) -> int:
    """Returns the exit status."""
    paths = find_recordings(inputs)
    events: list[Event] = []
    with ExitStack() as stack:
        sinks = [sys.stdout] if json else []
        if out:
            out.mkdir(parents=True, exist_ok=True)
            # The last scan's events stay until this one is complete.
            sinks.append(stack.enter_context((out / "events.partial.jsonl").open("w", encoding="utf-8")))
        if not json:
            stack.callback(show_events, events, results())  # after Ctrl-C too
        progress = stack.enter_context(progress_bar())
        task = progress.add_task("", total=len(paths))
        for done, path in enumerate(paths):
            progress.update(task, completed=done, description=f"{done + 1}/{len(paths)} {printable(path.name)}")

            def advance(share: float, done: int = done) -> None:
                progress.update(task, completed=done + share)

            for event in scan_path(path, models, camera, fps, advance):
                events.append(event)
                for sink in sinks:
                    write_line(event.to_dict(), sink)
                if event.type == "error":
                    complain(f"{event.source}: {event.label}")
    if out:
        (out / "events.partial.jsonl").replace(out / "events.jsonl")
    return int(any(event.type == "error" for event in events))
