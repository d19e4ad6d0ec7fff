"""Writes a whole recording again, with its score and its events drawn on it."""

from pathlib import Path

import cv2

from edge_tad.alerts.scale import LOW
from edge_tad.arrays import Array
from edge_tad.events import INCIDENTS, Event
from edge_tad.outputs.movie import write_movie
from edge_tad.outputs.overlay import RED, boxed, upright
from edge_tad.pipeline.scanned import NOT_JUDGED, Scanned
from edge_tad.review.media import annotated_name
from edge_tad.video.finding import open_recording
from edge_tad.video.recording import Shot
from edge_tad.video.sampling import slot

_WIDTH = 1280
_SHOWN_S = 1.0  # after an event's end
_GREEN, _GREY, _WHITE = (90, 180, 60), (110, 110, 110), (255, 255, 255)


def annotate(path: Path, scanned: Scanned, out: Path, fps: float, threads: int) -> None:
    incidents = [event for event in scanned.events if event.type in INCIDENTS]

    def drawn(shot: Shot) -> tuple[float, Array]:
        time_s, index = shot.time_ns / 1e9, slot(shot.time_ns)
        score = scanned.scores[index] if index < len(scanned.scores) else NOT_JUDGED
        now = [event for event in incidents if event.alert_s <= time_s <= (event.end_s or 0) + _SHOWN_S]
        return time_s, _overlaid(upright(shot.picture, _WIDTH), score, now)

    shots = (item for item in open_recording(path, fps, threads).read(every_picture=True) if isinstance(item, Shot))
    write_movie(out / annotated_name(scanned.source), map(drawn, shots), threads)


def _overlaid(image: Array, score: int, events: list[Event]) -> Array:
    for event in events:
        boxed(image, event.box_xyxy)
    width, height = image.shape[1], max(len(image) // 18, 14)
    image[:height] //= 3
    if score == NOT_JUDGED:
        words, colour, share = "not judged", _GREY, 1.0
    else:
        words, colour, share = f"score {score / 100:.2f}", RED if score >= 100 * LOW else _GREEN, score / 100
    cv2.rectangle(image, (0, height - 4), (round(share * width), height), colour, -1)
    words += "".join(f"   {event.type.replace('_', ' ').upper()}" for event in events)
    cv2.putText(image, words, (6, round(height * 0.65)), cv2.FONT_HERSHEY_SIMPLEX, height / 48, _WHITE, 1, cv2.LINE_AA)
    return image
