"""The `edge-tad` command. Each job is imported only when it runs, so that `--help` is quick."""

import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Exit, Option

from edge_tad.cli import export, making
from edge_tad.cli.options import (
    BACKENDS_HELP,
    BackendOption,
    CameraOption,
    DetectorOption,
    FpsOption,
    JsonOption,
    ModelOption,
    above_zero,
    known_backend,
)
from edge_tad.errors import EdgeTadError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("edge-tad"))
        raise Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Spots traffic accidents in video."""


@app.command()
def scan(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", readable=False, help="Files, or folders of them.")],
    camera: CameraOption = "auto",
    model: ModelOption = None,
    detector: DetectorOption = None,
    backend: BackendOption = "auto",
    fps: FpsOption = 10,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write the events to DIR/events.jsonl.")] = None,
    json: JsonOption = False,
) -> None:
    """Find the accidents in video files, folders of files and folders of frames."""
    from edge_tad.cli.scan import run_scan
    from edge_tad.pipeline.models import Models

    if camera == "dashcam" and detector:
        raise typer.BadParameter("--detector serves fixed cameras only, so it cannot go with --camera dashcam")
    models = Models(model, detector, backend)
    if camera != "auto" and models.only_camera not in (None, camera):
        raise typer.BadParameter(f"--camera is {camera}, but {model} is a {models.only_camera} model")
    raise Exit(run_scan(inputs, models, camera, fps, out, json))


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the video and its events go.")] = Path("edge-tad-demo"),
    backend: BackendOption = "auto",
    json: JsonOption = False,
) -> None:
    """Draw a short video of a crash at a junction, and scan it like any other file."""
    from edge_tad.cli.scan import run_scan
    from edge_tad.demo.video import write_demo
    from edge_tad.pipeline.models import Models

    out.mkdir(parents=True, exist_ok=True)
    write_demo(video := out / "junction.mp4")
    raise Exit(run_scan([video], Models(backend=backend), "auto", 10, out, json))


@app.command("eval")
def evaluate(
    manifest: Annotated[Path, Argument(readable=False, help="Our manifest, or a public data set's labels.")],
    model: ModelOption = None,
    detector: DetectorOption = None,
    backend: BackendOption = "auto",
    protocol: Annotated[
        Literal["causal", "paper"],
        Option(case_sensitive=False, help="paper smooths and rescales each clip with hindsight."),
    ] = "causal",
    fps: FpsOption = 10,
    json: JsonOption = False,
) -> None:
    """Measure accuracy on labelled clips, beside baselines that do nothing."""
    from edge_tad.cli.evaluate import run_eval
    from edge_tad.pipeline.models import Models

    raise Exit(run_eval(manifest, Models(model, detector, backend), protocol, fps, json))


@app.command()
def bench(
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="[VIDEO | SAVED.json...]", readable=False, help="With none, the demo's video is used."),
    ] = None,
    model: ModelOption = None,
    detector: DetectorOption = None,
    backends: Annotated[
        list[str] | None, Option("--backend", metavar="NAME", help=f"{BACKENDS_HELP} Give several to compare them.")
    ] = None,
    deadline_ms: Annotated[
        float, Option(callback=above_zero, help="Exit with 1 if the 99th percentile is over this.")
    ] = 80,
    skip: Annotated[bool, Option(help="Let the networks skip frames while all is calm, as `scan` does.")] = True,
    seconds: Annotated[float, Option(callback=above_zero, help="About how long to measure each back end.")] = 15,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write DIR/bench.json and DIR/bench.html.")] = None,
    json: JsonOption = False,
) -> None:
    """Measure latency, throughput, memory and power on this device, or compare saved runs."""
    from edge_tad.bench.record import Job
    from edge_tad.cli.bench import run_bench

    saved = [path for path in inputs or () if path.suffix.lower() == ".json"]
    if len(videos := [path for path in inputs or () if path not in saved]) > 1:
        raise typer.BadParameter("give one video at most")
    names = [known_backend(name.strip()) for names in backends or ["auto"] for name in names.split(",")]
    jobs = [Job(next(iter(videos), None), model, detector, name, deadline_ms, skip, seconds) for name in names]
    raise Exit(run_bench(saved, jobs if videos or backends or model or not saved else [], out, json))


@app.command()
def doctor(json: JsonOption = False) -> None:
    """Test this device's back ends, kernels and decoders, and say what to install."""
    from edge_tad.cli.doctor import run_doctor

    raise Exit(run_doctor(json))


app.add_typer(making.commands)
app.add_typer(export.commands, name="export")


def main() -> None:
    # Our arrays are too small to share out, and idle worker threads spin on the cores that the decoder needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal's encoding lacks
    logging.basicConfig(format="edge-tad: %(message)s")
    try:
        app()
    except (EdgeTadError, OSError) as error:
        from edge_tad.cli.screen import complain

        complain(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error)
        sys.exit(1)
