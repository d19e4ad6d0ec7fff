"""Turns stopped vehicles and wrong-way drivers into events."""

from dataclasses import replace

from edge_tad.events import Event, EventType, Origin
from edge_tad.incidents.stopped import Stopped
from edge_tad.incidents.wrong_way import WrongWay
from edge_tad.road_users.traffic import Traffic
from edge_tad.video.lookout import Sight
from edge_tad.video.zones import Zones

_LABELS = {"stopped_vehicle": "a vehicle stands where traffic flows", "wrong_way": "a vehicle drives against the flow"}


class Incidents:
    """What it has learned of the road outlasts a gap or a change of light, and goes when the view changes."""

    def __init__(self, origin: Origin, zones: Zones) -> None:
        self._origin, self._zones, self._last_s = origin, zones, 0.0
        self._open: dict[tuple[EventType, int], Event] = {}
        self._watchers = _watchers()

    def see(self, sight: Sight, traffic: Traffic | None) -> list[Event]:
        frame, events = sight.frame, []
        if sight.moved:
            events, self._watchers = self.close(), _watchers()
        for watcher in self._watchers.values() if sight.restart else ():
            watcher.forget_tracks()
        if traffic is None:
            return events
        found = {
            (kind, finding.key): finding
            for kind, watcher in self._watchers.items()
            for finding in watcher.step(traffic, frame.time_s, frame.step_s)
        }
        events += [replace(self._open.pop(key), end_s=self._last_s) for key in list(self._open) if key not in found]
        for (kind, key), finding in found.items():
            if (kind, key) not in self._open and self._zones.hold(frame, finding.box_xyxy[None])[0]:
                details = {"box_xyxy": frame.in_picture(finding.box_xyxy), "label": _LABELS[kind]}
                self._open[kind, key] = self._origin.event(kind, finding.start_s, frame.time_s, None, key, **details)
                events.append(self._open[kind, key])
        self._last_s = frame.time_s
        return events

    def close(self) -> list[Event]:
        events, self._open = self._open.values(), {}
        return [replace(event, end_s=self._last_s) for event in events]


def _watchers() -> dict[EventType, Stopped | WrongWay]:
    return {"stopped_vehicle": Stopped(), "wrong_way": WrongWay()}
