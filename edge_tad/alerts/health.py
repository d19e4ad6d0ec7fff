"""Turns what the lookout saw into events about the camera itself."""

from dataclasses import replace

from edge_tad.events import Event, Origin
from edge_tad.video.lookout import Sight

_SHORTEST_S = 1.0  # a wiper or a tunnel's mouth blinds a camera for less, and a flicker restores it for less
_LABELS = {"camera_dark": "the picture is dark or blank", "camera_frozen": "the picture is frozen"}


class Health:
    def __init__(self, origin: Origin, camera: str) -> None:
        self._origin, self._fixed = origin, camera == "fixed"
        self._open: Event | None = None
        self._blind_until_s = 0.0

    def see(self, sight: Sight) -> list[Event]:
        time_s, events = sight.frame.time_s, []
        if self._open and self._open.type == sight.blind:
            self._blind_until_s = time_s
        elif time_s - self._blind_until_s >= _SHORTEST_S:
            events = self.close()
        if sight.blind and not self._open and time_s - sight.blind_since_s >= _SHORTEST_S:
            self._open = self._origin.event(sight.blind, sight.blind_since_s, time_s, None, label=_LABELS[sight.blind])
            self._blind_until_s = time_s
            events.append(self._open)
        if sight.moved and self._fixed:
            events.append(self._origin.event("camera_moved", time_s, time_s, time_s, label="the view changed"))
        return events

    def close(self) -> list[Event]:
        event, self._open = self._open, None
        return [replace(event, end_s=self._blind_until_s)] if event else []
