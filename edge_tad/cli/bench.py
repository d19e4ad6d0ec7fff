"""The `bench` command."""

import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from edge_tad.bench.latency import measure
from edge_tad.cli.screen import complain, results
from edge_tad.demo.video import write_demo
from edge_tad.outputs.json_lines import write_line
from edge_tad.outputs.terminal import plain_table
from edge_tad.pipeline.models import Models
from edge_tad.video.finding import naming, open_recording


def run_bench(video: Path | None, models: Models, deadline_ms: float, json: bool) -> int:
    """Returns the exit status."""
    with tempfile.TemporaryDirectory() as folder:
        if (path := video) is None:
            write_demo(path := Path(folder, "demo.mp4"))
        detector = models.detector(models.camera_for([path]))
        with naming(path):
            latency = measure(detector, open_recording(path))
    met = latency.total.p99_ms <= deadline_ms
    about = {"model": detector.manifest.name, "backend": detector.backend, "video": str(video or "demo")}
    if json:
        record = {"type": "bench", **about, **asdict(latency), "deadline_ms": deadline_ms, "deadline_met": met}
        write_line(record, sys.stdout)
    else:
        table = plain_table("Stage", "Median, ms", "99th percentile, ms")
        for stage, time in (*latency.stages.items(), ("total", latency.total)):
            table.add_row(stage, f"{time.median_ms:8.2f}", f"{time.p99_ms:8.2f}")
        heading = "{model} on {backend}, {frames} frames of {video}".format(**about, frames=latency.frames)
        results().print(heading, table, markup=False)
    if not met:
        complain(f"the 99th percentile, {latency.total.p99_ms:.1f} ms, misses the deadline of {deadline_ms:g} ms")
    return int(not met)
