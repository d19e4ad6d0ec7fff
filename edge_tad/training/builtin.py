"""Makes the two built-in bundles from labelled clips: `python -m edge_tad.training.builtin --help`."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from edge_tad.alerts.calibration import peaks_of
from edge_tad.apps.demo import demo_frames
from edge_tad.apps.evaluation.cases import fingerprint, in_time
from edge_tad.apps.evaluation.datasets import Clip
from edge_tad.arrays import Array
from edge_tad.files import atomic_write
from edge_tad.inference.backends import cpu_backend
from edge_tad.inference.bundles import BUILT_IN, NewGraph, write_bundle
from edge_tad.inference.manifest import FORMAT_VERSION, Calibration, Camera, Manifest, Preprocessing, Provenance
from edge_tad.perception.road_users import RoadUserDetector
from edge_tad.scorers.dashcam import HEADS
from edge_tad.scorers.heads import LinearHead
from edge_tad.training.heads import Heads, bags, candidates_in, fit_heads, strengths_in
from edge_tad.training.replays import SIMULATED, Replay, replays, simulated_replay, staged_replays
from edge_tad.training.splits import read_halves, source_folds, thinned, training_clips
from edge_tad.training.staging import Plot
from edge_tad.video.clock import PERIOD_S
from edge_tad.video.frames import Preprocessor
from edge_tad.video.pictures import HEIGHT, WIDTH, ArrayPicture

FOLDS = 5
# The heads that raise accidents share 2 an hour.
FALSE_ALERTS_PER_HOUR = {"fixed": {"wreck": 2.0}, "dashcam": {"aftermath": 1.0, "wreck": 1.0, "warning": 10.0}}
_TAIL_PEAKS = 18  # fewer make a noisy threshold. More make a high one, as the tail is lighter than exponential

Manifests = Annotated[list[Path], typer.Argument(help="Tables of labelled clips, of both kinds of camera.")]
Work = Annotated[Path, typer.Option(help="Where `edge_tad.training.road_users` wrote. Replays are kept there too.")]

CAMERAS: tuple[Camera, ...] = ("fixed", "dashcam")
_SCORERS = {"fixed": "tracks", "dashcam": "motion"}
_TAKES = 5
_PLOTS: tuple[Plot, ...] = ("jolt", "collision", "collision", "graze", "stop", "pass")
_JUNCTIONS = 120
_INT8_TOLERANCE = 0.05  # between back ends
_WEAKEST_EXAMPLE = -5.0  # a normal stretch that is further from an alert holds no weight in place


@dataclass(frozen=True)
class Fitted:
    heads: dict[str, LinearHead]  # each alerts at a strength of 0
    calibration: Calibration


def left_out_sources(replays: Sequence[Replay]) -> Iterator[tuple[list[Replay], list[Replay]]]:
    """For each fold: the replays to fit on, and the filmed ones of the sources that those leave out."""
    fold_of = source_folds(list({each.clip: None for each in replays if each.clip.source != SIMULATED}), FOLDS)
    for fold in sorted(set(fold_of.values())):
        yield (
            [each for each in replays if fold_of.get(each.clip) != fold],
            [each for each in replays if fold_of.get(each.clip) == fold and each.is_filmed],
        )


def fitted(replays: Sequence[Replay], wreck: LinearHead | None = None) -> Fitted:
    """Fitted on all of the replays, which are of one kind of camera. `wreck` is as for `fit_heads`."""
    unseen = []
    for fitting, testing in left_out_sources(replays):
        heads = fit_heads(fitting, wreck)
        unseen += [(each, strengths_in(each, heads)) for each in testing]
    hours = sum(each.normal.sum() for each, _ in unseen) * PERIOD_S / 3600
    heads = fit_heads(replays, wreck)
    for name, per_hour in FALSE_ALERTS_PER_HOUR[replays[0].clip.camera].items():
        runs = [(each.times_s[each.normal], found[name][each.normal]) for each, found in unseen if each.normal.any()]
        threshold = tail_threshold(np.concatenate([peaks_of(run) for run in runs]), per_hour * hours)
        heads[name] = LinearHead(heads[name].weights, heads[name].bias - threshold)
        for _, found in unseen:
            found[name] -= threshold
    return Fitted(heads, _levels([(each, accident_strengths(found)) for each, found in unseen], hours))


def accident_strengths(by_head: Mapping[str, Array]) -> Array:
    strengths: Array = np.max([each for name, each in by_head.items() if name != "warning"], axis=0)
    return strengths


def tail_threshold(peaks: Array, alerts: float) -> float:
    """Where an exponential tail expects so many peaks to pass. Counting the two or three that do would be noisier."""
    tail = np.sort(peaks)[-_TAIL_PEAKS - 1 :]
    return float(tail[0] + (tail[1:] - tail[0]).mean() * np.log((len(tail) - 1) / alerts))


def _levels(unseen: Sequence[tuple[Replay, Array]], hours: float) -> Calibration:
    typical = float(np.median(np.concatenate([strengths[each.normal] for each, strengths in unseen])))
    peaks = [
        strengths[in_time(each.times_s, each.crash)].max(initial=typical) for each, strengths in unseen if each.crash
    ]
    medium, high = np.quantile([0, *(peak for peak in peaks if peak > 0)], [0.25, 0.55]).tolist()
    medium = max(medium, -typical / 20)
    method = (
        f"low aims at 2 false alarms an hour on {hours * 60:.0f} minutes of replays of unseen sources; "
        "of the crashes caught there, 75 % reach medium and 45 % reach high"
    )
    return Calibration(typical, 0.0, medium, max(high, medium - typical / 20), method)


def make(manifests: Manifests, work: Work, out: Path = BUILT_IN) -> None:
    """Fits on every clip. `benchmarks/builtin_accuracy.py` measures the same recipe on sources that it leaves out."""
    clips = training_clips(manifests)
    network = _with_reference((work / "road_users_all.onnx").read_bytes())
    wreck = None
    examples = {}
    for camera in CAMERAS:
        found = replayed(clips, camera, work)
        fit = fitted(found, wreck)
        wreck = fit.heads["wreck"]
        name = "aftermath" if camera == "dashcam" else "wreck"
        examples[name] = _examples(found, fit.heads, name)
        write_bundle(out / camera, _manifest(camera, fit, clips), {"road_users": network}, examples)


def replayed(clips: Sequence[Clip], camera: Camera, work: Path) -> list[Replay]:
    """Each clip is seen by the network that learned from the other half of the sources, as new footage would be."""
    half_of = read_halves(work)
    unseen_by = {
        half: RoadUserDetector(cpu_backend().load((work / f"road_users_{other}.onnx").read_bytes(), threads=1))
        for half, other in ("AB", "BA")
    }
    found = []
    for clip in thinned([clip for clip in clips if clip.camera == camera and not clip.is_other]):
        name = fingerprint(clip.path)
        detector = unseen_by[half_of.get(name, "A")]  # neither network saw a clip that is not listed
        found += _kept(work, name, partial(replays, clip, _TAKES - (clip.crash is None), detector))
        if camera == "dashcam" and clip.crash is None:
            found += _kept(work, f"{name}-staged", partial(staged_replays, clip, _PLOTS, detector))
    if camera == "fixed":
        found += _kept(
            work, "junctions", lambda: (simulated_replay(seed, unseen_by["B"]) for seed in range(_JUNCTIONS))
        )
    return [each for each in found if each.runs]


def _kept(work: Path, name: str, play: Callable[[], Iterable[Replay]]) -> list[Replay]:
    path = work / "replays" / f"{name}.pickle"
    if not path.exists():
        with atomic_write(path, shared=True) as partial_file:
            partial_file.write_bytes(pickle.dumps(list(play())))
    found: list[Replay] = pickle.loads(path.read_bytes())
    return found


def _manifest(camera: Camera, fit: Fitted, clips: Sequence[Clip]) -> Manifest:
    data = f"{len(clips)} clips of {len({clip.scene for clip in clips})} scenes: see MODEL_CARD.md"
    fingerprints = tuple(sorted(fingerprint(clip.path) for clip in clips))
    return Manifest(
        format_version=FORMAT_VERSION,
        name=camera,
        scorer=_SCORERS[camera],
        camera=camera,
        preprocessing=Preprocessing(WIDTH, HEIGHT, "gray"),
        graphs={},
        calibration=fit.calibration,
        provenance=Provenance(True, "python -m edge_tad.training.builtin", data, fingerprints),
        heads={name: head.stored(HEADS[name]) for name, head in fit.heads.items()},
    )


def _with_reference(network: bytes) -> NewGraph:
    """The reference input ships, so it is drawn and not filmed."""
    image = next(islice(demo_frames(), 68, None))
    drawn = Preprocessor().frame(ArrayPicture(image, "bgr"), 0).gray[None, None]
    return NewGraph(network, [drawn], cpu_backend().load(network).run(drawn), _INT8_TOLERANCE, "int8")


def _examples(found: Sequence[Replay], heads: Heads, name: str) -> Array:
    """The strongest row of each of a head's bags, as `SiteFit` takes them."""
    rows = []
    for bag in bags(found, [candidates_in(each, heads)[name] for each in found], name):
        strengths = heads[name].weigh(bag.rows)
        if bag.is_crash or strengths.max() > _WEAKEST_EXAMPLE:
            rows.append([*bag.rows[strengths.argmax()], bag.weight, bag.is_crash])
    return np.array(rows, np.float16)


if __name__ == "__main__":
    typer.run(make)
