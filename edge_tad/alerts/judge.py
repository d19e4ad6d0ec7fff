"""Takes one camera's frames through the gate and one model, to scores and findings. Calm frames may be skipped."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from edge_tad.alerts.incidents import StoppedVehicles, WrongWayDrivers
from edge_tad.alerts.lifecycle import HOLD_S, LOW, Finding, score_of
from edge_tad.arrays import Array
from edge_tad.errors import ModelError
from edge_tad.events import EventType
from edge_tad.inference.manifest import Camera
from edge_tad.perception.boxes import Traffic
from edge_tad.perception.stop_map import StopMap
from edge_tad.scorers.contract import Model, Scorer, ScorerOutput, Stopwatch, StreamOptions
from edge_tad.video.cuts import Thumbnail
from edge_tad.video.frames import Frame
from edge_tad.video.gate import FrameGate, FrameStatus
from edge_tad.video.pictures import HEIGHT, WIDTH
from edge_tad.video.zones import Zones

# Shares of the way from a typical strength to an alert. TGU-Net goes back for skipped frames, so it may go nearer.
_CALM_SHARES = defaultdict(lambda: 0.5, tgu=0.75)
_MOVING_STEP_S = 0.25  # one frame in three, so that three bad frames in a row cannot all be missed
_STILL_STEP_S = 0.45  # one frame in five
_STILL_S = 4.0  # the longest that a scorer remembers, so that by then all it holds is the same still picture

_SHORTEST_BLIND_S = 1.0  # a wiper or a tunnel's mouth blinds a camera for less
_LABELS: dict[EventType, str] = {
    "camera_dark": "the picture is dark or blank",
    "camera_frozen": "the picture is frozen",
    "camera_moved": "the view changed",
    "collision_warning": "a road user is on a collision course",
    "stopped_vehicle": "a vehicle stands where traffic flows",
    "wrong_way": "a vehicle drives against the flow",
}


@dataclass(frozen=True)
class Observation:
    """What came of one sampled frame."""

    time_s: float
    camera: Camera
    score: float | None  # None if it was not judged
    output: ScorerOutput | None
    findings: tuple[Finding, ...]
    breaks: bool  # the scores before it no longer hold
    motion_step_s: float | None  # if it shows plain motion, the time since the last new picture

    @property
    def raw(self) -> float | None:
        """The strength before any smoothing."""
        if self.output is None:
            return None
        return self.output.strength if self.output.raw is None else self.output.raw

    def with_accidents_only(self) -> "Observation":
        """For a frame that is judged again, of which all else is known already."""
        return replace(self, findings=tuple(each for each in self.findings if each.type == "accident"))


class Judge:
    def __init__(
        self,
        model: Model,
        skip: bool,
        zones: Zones,
        stopwatch: Stopwatch,
        stop_map: StopMap | None,
        track_ids: Iterator[int],
    ) -> None:
        """With no `stop_map` it does not learn where traffic stops."""
        calibration = model.manifest.calibration
        calm_share = _CALM_SHARES[model.manifest.scorer]
        calm_below = calibration.typical + calm_share * (calibration.low - calibration.typical) if skip else -math.inf
        self.seen_s = -math.inf  # the time of its last frame
        self._model = model
        self._camera = model.manifest.camera
        zones = zones if self._camera == "fixed" else Zones()
        self._options = StreamOptions(stopwatch, calm_below, zones, stop_map or StopMap(), track_ids)
        self._stop_map = stop_map
        self._accident_s = -math.inf  # when one was last found
        self._undecided: list[Finding] = []  # the accident that it would be, if no more of it were seen
        self._gate = FrameGate(self._camera)
        self._scorer: Scorer | None = None
        self._is_eager = False  # the next frames are unlikely to be skipped
        self._scored: tuple[Frame, ScorerOutput] | None = None  # the scorer's last frame
        self._incidents: list[Finding] = []
        self._forget_the_road()

    @property
    def lifeless(self) -> bool:
        return self._gate.freeze_detector.lifeless(self.seen_s)

    def heat(self) -> Array | None:
        """Where the evidence for the last score lay, over the whole upright picture."""
        if not (self._scored and self._scored[1].heat):
            return None
        bars = self._scored[0].bars
        across, down = (round(side * bar / (1 - 2 * bar)) for side, bar in zip((WIDTH, HEIGHT), bars, strict=True))
        canvas = cv2.resize(self._scored[1].heat().astype(np.float32), (WIDTH, HEIGHT))
        return np.pad(canvas, ((down, down), (across, across)))

    def traffic_directions(self) -> list[tuple[float, ...]]:
        """Where traffic has been seen to go one way: x and y as fractions of the picture, and a unit direction."""
        if self._scored is None:
            return []
        places, directions = self._wrong_way.one_way_cells()
        boxes = self._scored[0].all_in_picture(np.tile(places, 2))
        return [(*box[:2], *direction) for box, direction in zip(boxes, directions.tolist(), strict=True)]

    def set_zones(self, zones: Zones) -> None:
        """A new scorer takes over. What has been learned of the road is kept."""
        if self._camera == "fixed":
            self._options = replace(self._options, zones=zones)
            self._scorer = None
            for detector in self._incident_detectors.values():
                detector.forget_tracks()

    def drop_candidate(self) -> None:
        """For when it has been decided, so that it is not reported twice."""
        self._undecided = []

    def look_ahead(self, frame: Frame) -> None:
        """From any thread. A GPU is the bottleneck whichever thread feeds it, so it gains nothing."""
        if self._is_eager and not self._model.on_gpu and (scorer := self._scorer):
            scorer.look_ahead(frame)

    def see(self, frame: Frame, thumbnail: Thumbnail, panning_since_s: float | None = None) -> Observation:
        self.seen_s = frame.time_s
        status = self._gate.see(frame, thumbnail, panning=panning_since_s is not None)
        self._options.stopwatch.lap("prepare")
        breaks = bool(status.blind or status.restart)
        findings = [*self._camera_findings(status, panning_since_s)]
        if breaks:  # a crash can knock a camera out, so an open candidate is decided at once
            findings += self._undecided
            self.drop_candidate()
        output = self._score(status) if status.usable else None
        score = score_of(output.strength, self._model.manifest.calibration) if output else None
        if output:
            findings += self._scorer_findings(output, frame.time_s)
        self._is_eager = output is not None and not self._skipped_s(status, output)
        findings += [replace(each, if_it_ends=True) for each in self._undecided]
        findings += self._incident_findings(status, output.traffic if output else None)
        motion_step_s = self._gate.freeze_detector.motion_step_s
        return Observation(frame.time_s, self._camera, score, output, tuple(findings), breaks, motion_step_s)

    def _score(self, status: FrameStatus) -> ScorerOutput | None:
        frame = status.frame
        if status.restart or self._scorer is None:
            self._scorer = self._model.new_scorer(self._options)
            self._scored = None
        if self._scored:
            last_frame, last = self._scored
            if frame.time_s - last_frame.time_s < self._skipped_s(status, last):
                if last.may_skip:
                    self._scorer.skip(frame)
                return replace(last, skipped=True)
        output = self._scorer.step(frame)
        if output and math.isnan(output.strength):
            raise ModelError(f"{self._model.manifest.name}: the network's output is not a number")
        self._scored = (frame, output) if output else None
        return output

    def _skipped_s(self, status: FrameStatus, last: ScorerOutput) -> float:
        """For how long `last` may stand for later frames too. Not in an accident, whose end one frame can put off."""
        if last.strength >= self._options.calm_below or self._in_accident:
            return 0
        return _STILL_STEP_S if status.still_s >= _STILL_S else _MOVING_STEP_S if last.may_skip else 0

    @property
    def _in_accident(self) -> bool:
        return self.seen_s - self._accident_s <= HOLD_S

    def _scorer_findings(self, output: ScorerOutput, time_s: float) -> list[Finding]:
        if accidents := self._accident_findings(output):
            self._accident_s = time_s
        if self._in_accident:  # all that it sees belongs to that accident
            self.drop_candidate()
            return accidents
        self._undecided = self._accident_findings(output.if_it_ends)
        if output.threat_xyxy is None:
            return []
        return [Finding("collision_warning", time_s, _LABELS["collision_warning"], box_xyxy=output.threat_xyxy)]

    def _accident_findings(self, output: ScorerOutput | None) -> list[Finding]:
        score = score_of(output.strength, self._model.manifest.calibration) if output else 0
        if output is None or score < LOW:
            return []
        return [Finding("accident", output.onset_s, output.label, score, output.box_xyxy)]

    def _camera_findings(self, status: FrameStatus, panning_since_s: float | None) -> Iterator[Finding]:
        time_s = status.frame.time_s
        if status.blind and time_s - status.blind_since_s >= _SHORTEST_BLIND_S:
            yield Finding(status.blind, status.blind_since_s, _LABELS[status.blind])
        if status.moved and self._camera == "fixed":
            start_s = panning_since_s or time_s
            yield Finding("camera_moved", start_s, _LABELS["camera_moved"], momentary=panning_since_s is None)

    def _incident_findings(self, status: FrameStatus, traffic: Traffic | None) -> list[Finding]:
        """What has been learned of the road outlasts a gap or a change of light, and goes when the view changes."""
        frame = status.frame
        if status.moved:
            self._forget_the_road()
            if self._stop_map:
                self._stop_map.forget()
        if self._stop_map and traffic is not None:
            self._stop_map.step(traffic, frame.time_s, is_accident=self._in_accident)
        if status.restart:
            for detector in self._incident_detectors.values():
                detector.forget_tracks()
        if traffic is not None:
            self._incidents = [
                Finding(kind, start_s, _LABELS[kind], box_xyxy=frame.in_picture(box_xyxy))
                for kind, detector in self._incident_detectors.items()
                for start_s, box_xyxy in detector.step(traffic, frame.time_s, frame.step_s)
                if self._options.zones.hold(frame, box_xyxy[None])[0]
            ]
        return [] if status.blind else self._incidents

    def _forget_the_road(self) -> None:
        self._wrong_way = WrongWayDrivers()
        self._incident_detectors: dict[EventType, StoppedVehicles | WrongWayDrivers] = {
            "stopped_vehicle": StoppedVehicles(),
            "wrong_way": self._wrong_way,
        }
        self._incidents = []
