"""From one camera's normal video to a calibrated TGU-Net bundle."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch

from edge_tad.bundle.manifest import UNCALIBRATED, Precision, Provenance
from edge_tad.bundle.writing import check_destination
from edge_tad.evaluation.traces import fingerprint
from edge_tad.export.parts import in_torch
from edge_tad.export.samples import COUNT
from edge_tad.export.tgu import TguSettings, export_tgu, mask_graph, psnr_db
from edge_tad.networks.checkpoints import Checkpoint, Header
from edge_tad.progress import OnProgress, silently
from edge_tad.spread import spread
from edge_tad.training.devices import choose_device
from edge_tad.training.finishing import Finished, calibrate_into
from edge_tad.training.resume import workspace
from edge_tad.training.tgu import Recipe, runs_in, train_tgu
from edge_tad.training.tgu_video import Stretches, store_frames
from edge_tad.video.finding import find_recordings
from edge_tad.video.folder import DEFAULT_FPS


@dataclass(frozen=True)
class FitJob:
    settings: TguSettings
    recipe: Recipe
    yolo: Path | None = None
    precision: Precision = "fp32"
    false_alarms_per_day: float = 24
    fps: float = DEFAULT_FPS
    device: str = "auto"


def fit(videos: Sequence[Path], out: Path, job: FitJob, on_progress: OnProgress = silently) -> Finished:
    check_destination(out)
    config, device, mask = job.settings.network, choose_device(job.device), mask_graph(job.yolo)
    stretches = Stretches.of(find_recordings(videos), job.fps)
    clips = tuple(map(fingerprint, stretches.paths))
    with workspace(out, clips, config, job.recipe, job.fps) as work:
        store = store_frames(stretches, config.side, work / "frames.rgb", on_progress)
        network = train_tgu(store, config, job.recipe, device, work / "state.pt", on_progress)
        on_progress("Exporting", 0)
        held_out = runs_in(store, config.history, held_out=True)
        runs = [store.run(last, config.history + 1) for last in spread(held_out, COUNT)]
        provenance = Provenance(True, "edge-tad fit", f"{stretches.starts_s[-1]:.0f} s of one camera's video", clips)
        about = UNCALIBRATED, provenance
        agreement = export_tgu(network, job.settings.psnr_over, mask, runs, job.precision, about, work / "bundle")
        header = Header("tgu", msgspec.to_builtins(job.settings), provenance)
        checkpoint = Checkpoint(header, network.state_dict(), torch.from_numpy(np.stack(runs)))
        video = stretches.for_calibration()
        found = calibrate_into(work / "bundle", checkpoint, video, job.false_alarms_per_day, out, on_progress)
    gains = [psnr_db(in_torch(network, [run[None, :-1]])[0][0], run) - psnr_db(run[-2], run) for run in runs]
    return Finished(agreement, found, float(np.mean(gains)))
