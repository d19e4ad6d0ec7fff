"""Calibrates a model on the events that were marked on the status page."""

from pathlib import Path

from edge_tad.alerts.marked import fitted_to_marks
from edge_tad.bundle.writing import copy_bundle
from edge_tad.errors import ManifestError
from edge_tad.evaluation.datasets import read_clips
from edge_tad.pipeline.calibrate import peak_of
from edge_tad.pipeline.models import Models


def calibrate_on_marks(marks: Path, models: Models, out: Path) -> str:
    """Says what the new threshold makes of them."""
    clips = [clip for clip in read_clips(marks) if models.only_camera in (None, clip.camera)]
    if len(cameras := {clip.camera for clip in clips}) != 1:
        cause = "both kinds of camera: choose one with --model" if cameras else "no clip for this kind of camera"
        raise ManifestError(f"{marks}: it lists {cause}")
    bundle, detector = models.bundle(clips[0].camera), models.detector(clips[0].camera)
    false, real = ([peak_of(detector, c.path) for c in clips if bool(c.crash) == crashed] for crashed in (False, True))
    found = fitted_to_marks(bundle.manifest.calibration, false, real)
    copy_bundle(bundle, out, found.calibration)
    return (
        f"Its threshold is {found.calibration.low:.3g}, which silences {found.silenced} of {len(false)} false alarms "
        f"and catches {found.caught} of {len(real)} crashes."
    )
