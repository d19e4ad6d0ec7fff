"""Scans one recording from end to end."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from edge_tad.errors import VideoError
from edge_tad.events import Event, Origin
from edge_tad.pipeline.ahead import ahead
from edge_tad.pipeline.models import Models
from edge_tad.stream import Result, Stream
from edge_tad.video.finding import open_recording
from edge_tad.video.folder import DEFAULT_FPS
from edge_tad.video.lookout import LONGEST_STEP_S
from edge_tad.video.mount import guess_camera
from edge_tad.video.previewed import Previewed
from edge_tad.video.recording import Damage, Recording, Shot

Played = Generator[tuple[Shot, Result] | Damage, None, None]
_PICTURES_AHEAD = 4
_ONE_DAMAGE_S = 2.0  # faults this close together are reported as one
_MOST_CAUSES = 3
_WARM_UP_S = 1.5  # at most; more time than this that was not judged is worth a mention


def scan_path(
    path: Path,
    models: Models,
    camera: str = "auto",
    fps: float = DEFAULT_FPS,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Iterator[Event]:
    """Each event once, when it has ended, and then a summary. A recording that cannot be read gives an error event."""
    origin = Origin(str(path))
    try:
        recording = open_recording(path, fps)
        camera, source = models.only_camera or camera, Previewed(recording)
        if camera == "auto":  # only the built-in detectors are chosen from, and only YOLO needs colour
            camera = guess_camera(recording, None if models.yolo else source.preview())
        stream = models.detector(camera).stream(origin.source)
        yield from _events(recording, play(source.read(), stream), stream, origin, camera, on_progress)
    except VideoError as error:
        yield origin.event("error", 0.0, 0.0, 0.0, label=str(error))


def play(
    items: Generator[Shot | Damage, None, None], stream: Stream, includes: Callable[[float], bool] = lambda time_s: True
) -> Played:
    """Decodes on one thread and scores on this one, the pictures at the times that `includes` takes."""
    with closing(ahead(items, _PICTURES_AHEAD)) as decoded:
        for item in decoded:
            if isinstance(item, Damage):
                yield item
            elif includes(item.time_ns / 1e9):
                yield item, stream.see(item.picture, item.time_ns)


def _events(
    recording: Recording,
    played: Played,
    stream: Stream,
    origin: Origin,
    camera: str,
    on_progress: Callable[[float], None],
) -> Iterator[Event]:
    counts, end_s, samples = Counter[str](), 0.0, 0
    damage: Event | None = None
    failure = None
    try:
        for item in played:
            if isinstance(item, Damage):
                time_s = item.time_ns / 1e9
                if damage and time_s - (damage.end_s or 0) > _ONE_DAMAGE_S:
                    yield damage
                    damage = None
                damage = _extended(damage or origin.event("damage", time_s, time_s, None), time_s, item.cause)
                continue
            result = item[1]
            end_s, samples = result.time_s, samples + result.sampled
            ended = [event for event in result.events if event.end_s is not None]
            counts.update(event.type for event in ended)
            yield from ended
            if result.sampled and recording.duration_s:
                on_progress(min(end_s / recording.duration_s, 1))
    except VideoError as error:
        if not samples:
            raise
        failure = origin.event("error", end_s, end_s, end_s, label=str(error))
    last = [*stream.close(), *filter(None, (damage, failure))]
    counts.update(event.type for event in last)
    yield from last
    length_s = end_s + min(1 / recording.fps, LONGEST_STEP_S)
    judged_s = min(stream.judged_s, length_s)
    yield origin.event(
        "summary",
        0.0,
        length_s,
        length_s,
        label=_verdict(counts, judged_s, length_s, samples),
        camera=camera,
        judged_s=judged_s,
        not_judged_s=length_s - judged_s,
        accidents=counts["accident"],
    )


def _extended(damage: Event, end_s: float, cause: str) -> Event:
    causes = dict.fromkeys([*(damage.label.split("; ") if damage.label else ()), cause])
    return replace(damage, end_s=end_s, label="; ".join(list(causes)[:_MOST_CAUSES]))


def _verdict(counts: Counter[str], judged_s: float, length_s: float, samples: int) -> str:
    """It says "no accident" only of a recording that was judged from its warm-up to its end."""
    whole = length_s - judged_s <= _WARM_UP_S and not (counts["damage"] or counts["error"])
    blind = " and ".join(state for state in ("dark", "frozen") if counts[f"camera_{state}"])
    if found := counts["accident"]:
        verdict = f"{found} accident{'s' * (found > 1)}"
        return verdict if whole else f"{verdict} in the {judged_s:.1f} s that could be judged"
    if judged_s > 0 and whole and not blind:
        return "no accident"
    if judged_s > 0:
        return f"only partly judged{f', the camera was {blind}' if blind else ''}: nothing found in {judged_s:.1f} s"
    if blind:
        return f"not judged: the camera was {blind}"
    if length_s <= _WARM_UP_S:
        return "not judged: too short, it ends before the warm-up does"
    if samples * LONGEST_STEP_S < length_s:
        return f"not judged: it has fewer than {1 / LONGEST_STEP_S:.1f} frames a second"
    return "not judged: no stretch of clear, moving picture outlasts the warm-up"
