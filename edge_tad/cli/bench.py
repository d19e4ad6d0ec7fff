"""The `bench` command."""

import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from edge_tad.bench.measuring import measure_apart
from edge_tad.bench.record import Job, read_saved
from edge_tad.bench.tables import STAGE_HEADINGS, fact_rows, stage_rows, titles, write_html
from edge_tad.cli.screen import complain, results
from edge_tad.files import written_whole
from edge_tad.outputs.json_lines import write_line
from edge_tad.outputs.terminal import text_table


def run_bench(saved: Sequence[Path], jobs: Sequence[Job], out: Path | None, json: bool) -> int:
    """Returns the exit status, which saved runs play no part in."""
    earlier = [run for path in saved for run in read_saved(path)]
    measured = [measure_apart(job) for job in jobs]
    runs = earlier + measured
    if json:
        for run in runs:
            write_line(msgspec.to_builtins(run), sys.stdout)
    else:
        for title, run in zip(titles(runs), runs, strict=True):
            results().print(text_table((f"{title}: stage, ms", *STAGE_HEADINGS[1:]), stage_rows(run)), "")
        results().print(text_table(("", *titles(runs)), fact_rows(runs)))
    if out:
        with written_whole(out / "bench.json") as partial:
            partial.write_bytes(msgspec.json.Encoder().encode_lines(runs))
        write_html(runs, out / "bench.html")
    for run in (late := [run for run in measured if not run.deadline_met]):
        complain(f"the 99th percentile, {run.total.p99_ms:.1f} ms, misses the deadline of {run.deadline_ms:g} ms")
    return int(bool(late))
