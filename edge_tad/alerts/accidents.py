"""Turns scores into accident events."""

from dataclasses import replace

from edge_tad.alerts.scale import LOW, risk_of
from edge_tad.events import Event, Origin
from edge_tad.scorers.contract import Evidence

HOLD_S = 3.0  # scores this close together belong to one accident: a second impact, a vehicle that rolls to rest


class Accidents:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._open: Event | None = None
        self._last_s = 0.0

    def see(self, time_s: float, score: float, evidence: Evidence | None) -> list[Event]:
        events = self.close() if time_s - self._last_s > HOLD_S else []
        if evidence is None or score < LOW:
            return events
        self._last_s, began = time_s, self._open is None
        event = self._open or self._origin.event("accident", min(evidence.onset_s, time_s), time_s, None)
        if score > (event.confidence or 0):
            event = replace(
                event, confidence=score, risk=risk_of(score), box_xyxy=evidence.box_xyxy, label=evidence.label
            )
        self._open = event
        return [*events, event] if began else events

    def close(self) -> list[Event]:
        event, self._open = self._open, None
        return [replace(event, end_s=self._last_s)] if event else []
