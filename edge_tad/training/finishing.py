"""The last steps of `fit` and `train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_tad.alerts.calibrating import Calibrated
from edge_tad.bundle.manifest import CHECKPOINT_NAME
from edge_tad.bundle.reading import Bundle
from edge_tad.detector import Detector
from edge_tad.export.parts import Agreement
from edge_tad.networks.checkpoints import Checkpoint, save_checkpoint
from edge_tad.pipeline.calibrate import Normal, calibrate
from edge_tad.progress import OnProgress


@dataclass(frozen=True)
class Finished:
    agreement: Agreement
    calibrated: Calibrated
    gain_db: float | None = None  # of TGU-Net's PSNR over copying the last frame, on held-out frames


def calibrate_into(
    exported: Path, checkpoint: Checkpoint, video: Sequence[Normal], per_day: float, out: Path, on_progress: OnProgress
) -> Calibrated:
    """Calibrates through the runtime, so that the threshold fits the graphs that will really run."""
    save_checkpoint(checkpoint, exported / CHECKPOINT_NAME)
    bundle = Bundle(exported)
    return calibrate(bundle, Detector.of(bundle), video, per_day, out, on_progress)
