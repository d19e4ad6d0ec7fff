"""Scores one camera's frames. Files, cameras, `eval` and `bench` all come through here."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count
from numbers import Real

from edge_tad.alerts.judge import Judge, Observation
from edge_tad.alerts.lifecycle import EventTracker
from edge_tad.alerts.verdict import Coverage, warm_up_of
from edge_tad.arrays import Array, CudaArray
from edge_tad.errors import FrameError
from edge_tad.events import Event, Track
from edge_tad.inference.manifest import Camera
from edge_tad.perception.stop_map import StopMap
from edge_tad.scorers.contract import Model, Stopwatch
from edge_tad.video.camera_kind import CameraKindDetector
from edge_tad.video.clock import Clock, Sampler
from edge_tad.video.cuts import Thumbnail, carries_on_from
from edge_tad.video.frames import DevicePicture, Frame, Preprocessor, UploadedPicture
from edge_tad.video.gate import LONGEST_STEP_S
from edge_tad.video.pictures import ArrayPicture, Picture, TimedFrame
from edge_tad.video.zones import Zones

_REMEMBERED_FRAMES = 50  # they are judged again when the kind of camera changes, so that no warm-up hides a crash
# A clock in the wrong unit gives this many frames in one slot. A backlog that is stamped as it is read gives fewer.
_FRAMES_IN_THE_FIRST_SLOT = 30
_FASTEST_STEP_NS = 500_000
_FRAMES_IN_A_LATER_SLOT = 300


@dataclass(frozen=True)
class Result:
    score: float  # 0..1; an alert begins at 0.5. It is 0 when not valid, and then means nothing
    valid: bool  # False while warming up, and when the picture is dark, frozen or follows a gap
    events: tuple[Event, ...] = ()  # those that began or ended with this frame
    time_s: float = 0.0  # since the stream's first frame
    sampled: bool = False  # False between samples, where the last score holds
    strength: float | None = None  # the score before calibration, if this very frame was judged
    raw: float | None = None  # likewise, before any smoothing: TTHF's score, or minus TGU-Net's PSNR in dB
    skipped: bool = False  # all was calm, so a network was not run and its last output stood in
    updates: tuple[Event, ...] = ()  # open events whose risk rose with this frame
    # For edge-tad's own jobs: this frame's observation, after those of any earlier frames that were judged again.
    observations: tuple[Observation, ...] = field(default=(), repr=False, compare=False)
    collision_warning: bool = False  # such an event is open
    tracks: tuple[Track, ...] = ()  # the road users that a built-in detector follows, as of the last judged frame


@dataclass(frozen=True)
class Prepared:
    """A picture after the work that needs no earlier result."""

    timed: TimedFrame
    sample: tuple[Frame, Thumbnail] | None  # None between samples


class Stream:
    """Made by `Detector.stream`. Call it from one thread at a time; different streams may run at once."""

    def __init__(
        self,
        model_for: Callable[[Camera], Model],
        camera: Camera | None,
        source: str,
        *,
        skip: bool = True,
        zones: Zones | None = None,
        run_id: int = 0,
        needs_colour: bool = False,
        stop_map: StopMap | None = None,
    ) -> None:
        """With no `camera` the picture decides, and goes on deciding. `needs_colour` then says that a model does.

        With a `stop_map` it learns where traffic stops. A scan has none, so that its parts can be scored in any order.
        """
        self.coverage = Coverage()
        self.stop_map = stop_map
        self._model_for = model_for
        self._source = source
        self._skip = skip
        self._zones = zones or Zones()
        self._needs_colour = needs_colour and camera is None
        self._on_gpu = camera is not None and model_for(camera).on_gpu
        self._caller_clock = Clock(longest_gap_ns=math.inf)
        self._sampler = Sampler()
        self._preprocessor = Preprocessor()
        self._kind_detector = CameraKindDetector(camera)
        self._judges: dict[Camera, Judge] = {}
        self._tracker = EventTracker(source, run_id)
        self._stopwatch = Stopwatch()
        self._track_ids = count()
        self._recent: deque[tuple[Frame, Thumbnail]] = deque(maxlen=_REMEMBERED_FRAMES)
        self._last: TimedFrame | None = None
        self._held: Observation | None = None  # the last judged frame
        self._frames_in_slot = 0
        self._closed = False

    @property
    def camera(self) -> Camera:
        """The kind of camera that it takes this one for now."""
        return self._kind_detector.camera or "fixed"

    @property
    def camera_is_settled(self) -> bool:
        return self._kind_detector.settled

    @property
    def judged_s(self) -> float:
        """Seconds of video that were judged so far."""
        return self.coverage.judged_s

    @property
    def lifeless(self) -> bool:
        """Whether no picture so far has shown that it is live, and not a frozen one."""
        return self.camera in self._judges and self._judges[self.camera].lifeless

    @property
    def stages_ms(self) -> dict[str, float]:
        """The time that each stage of the last update took."""
        return self._stopwatch.stages_ms

    def heat(self) -> Array | None:
        """Where the evidence for the last score lay: float32 over the whole upright picture, on no set scale."""
        return self._judges[self.camera].heat() if self.camera in self._judges else None

    def learned(self) -> bytes:
        """Where a fixed camera's traffic usually stops. Give it to the stream that takes over after a restart."""
        return (self.stop_map or StopMap()).to_bytes()

    def traffic_directions(self) -> list[tuple[float, ...]]:
        """Where a fixed camera has seen traffic go one way: x, y, across and down."""
        return self._judges["fixed"].traffic_directions() if "fixed" in self._judges else []

    def update(self, image: Array | CudaArray, time_ns: int, pixel_format: str = "bgr") -> Result:
        """Takes the next frame, at any rate. The image is not kept, so its buffer is free again on return.

        `time_ns` is the capture time in nanoseconds, on any clock. `pixel_format` is bgr, rgb, gray or nv12.
        """
        if not (isinstance(time_ns, Real) and time_ns % 1 == 0):
            raise FrameError(f"time_ns must be a whole number of nanoseconds, not {time_ns!r}")
        kind = DevicePicture if hasattr(image, "__cuda_array_interface__") else ArrayPicture
        picture = kind.checked(image, pixel_format)
        if not self._caller_clock.started:
            self._tracker = EventTracker(self._source, run_id=int(time_ns))
        result = self.see(picture, self._caller_clock.place(int(time_ns)))
        self._frames_in_slot = 1 if result.sampled else self._frames_in_slot + 1
        self._check_clock()
        return result

    def see(self, picture: Picture, time_ns: int) -> Result:
        """`update` for a picture from one of our own decoders, whose time is on a `Clock` already."""
        self._stopwatch.start()
        return self._score(self._prepared(picture, time_ns))

    def prepare(self, picture: Picture, time_ns: int) -> Prepared:
        """The first half of `see`, with the networks that are sure to be needed. Another thread may call it, ahead."""
        prepared = self._prepared(picture, time_ns)
        if prepared.sample and (judge := self._judges.get(self.camera)):
            judge.look_ahead(prepared.sample[0])
        return prepared

    def score(self, prepared: Prepared) -> Result:
        """The second half."""
        self._stopwatch.start()
        return self._score(prepared)

    def _prepared(self, picture: Picture, time_ns: int) -> Prepared:
        timed = TimedFrame(picture, time_ns)
        if not self._sampler.takes(time_ns):
            return Prepared(timed, None)
        if self._on_gpu and not isinstance(picture, DevicePicture):
            picture = UploadedPicture(picture)
        frame = self._preprocessor.frame(picture, time_ns / 1e9)
        return Prepared(timed, (frame, Thumbnail.of(frame.gray)))

    def _score(self, prepared: Prepared) -> Result:
        if self._closed:
            raise FrameError("this stream is closed: get a new one from the detector")
        self._last = prepared.timed
        time_s = prepared.timed.time_ns / 1e9
        if prepared.sample is None:
            return self._held_result(time_s)
        observations = self._observe(*prepared.sample)
        for each in observations:
            self._note(each)
        changes = self._tracker.step(time_s, [finding for each in observations for finding in each.findings])
        self._stopwatch.lap("alerts")
        result = replace(
            self._held_result(time_s),
            sampled=True,
            events=changes.events,
            updates=changes.updates,
            observations=tuple(observations),
        )
        if not (observations and (output := observations[-1].output)):
            return result
        return replace(result, strength=output.strength, raw=observations[-1].raw, skipped=output.skipped)

    def set_zones(self, zones: Zones) -> None:
        """From the next frame on, after a warm-up."""
        self._zones = zones
        for judge in self._judges.values():
            judge.set_zones(zones)

    def carries_on_with(self, opening: Iterable[TimedFrame]) -> int | None:
        """How many nanoseconds of the last pictures a new file repeats, or None if there is a cut before it."""
        if self._last is None:
            return None
        preprocessor = copy(self._preprocessor)
        earlier = [(round(frame.time_s * 1e9), frame.gray) for frame, _ in self._recent]
        if earlier[-1][0] < self._last.time_ns:
            earlier.append((self._last.time_ns, preprocessor.frame(self._last.picture, 0).gray))
        return carries_on_from(earlier, ((each.time_ns, preprocessor.frame(each.picture, 0).gray) for each in opening))

    def close(self) -> list[Event]:
        """Ends the stream. Returns the events that were still open, and any accident that was still being checked."""
        self._closed = True
        if self.lifeless:  # it ends too soon to be declared frozen, and cannot be vouched for either
            self.coverage.withdraw(0.0)
        return self.interrupt()

    def interrupt(self) -> list[Event]:
        """Ends the events that are open, as when the camera goes offline. More frames may follow."""
        for judge in self._judges.values():
            judge.drop_candidate()
        return self._tracker.close()

    def _observe(self, frame: Frame, thumbnail: Thumbnail) -> list[Observation]:
        kind = self._kind_detector
        kind.see(frame.gray, thumbnail, frame.time_s)
        observations = []
        if kind.camera:
            judge = self._judge(kind.camera)
            # The model for fixed cameras would take the background of a camera that was still moving for traffic.
            since_s = kind.standing_since_s if kind.camera == "fixed" else -math.inf
            missed = (each for each in self._recent if each[0].time_s > judge.seen_s and each[0].time_s >= since_s)
            observations = [judge.see(*each).with_accidents_only() for each in missed]
            observations.append(judge.see(frame, thumbnail, kind.panning_since_s if kind.camera == "fixed" else None))
        self._recent.append((frame.detached(self._needs_colour and not kind.settled), thumbnail))
        return observations

    def _judge(self, camera: Camera) -> Judge:
        if camera not in self._judges:
            stop_map = self.stop_map if camera == "fixed" else None
            model = self._model_for(camera)
            self._judges[camera] = Judge(model, self._skip, self._zones, self._stopwatch, stop_map, self._track_ids)
            self.coverage.warm_up_s = warm_up_of(model.manifest)
        return self._judges[camera]

    def _note(self, observation: Observation) -> None:
        if observation.score is not None:
            self._held = observation
        elif observation.breaks:
            self._held = None
        self.coverage.add(observation.time_s, observation.score is not None, observation.motion_step_s)
        for finding in observation.findings:
            if finding.type == "camera_frozen":
                self.coverage.withdraw(finding.start_s)

    def _held_result(self, time_s: float) -> Result:
        held = self._held
        if held is None or held.score is None or held.output is None or time_s - held.time_s > LONGEST_STEP_S:
            return Result(0.0, False, time_s=time_s)
        is_warning = any(event.type == "collision_warning" for event in self._tracker.open_events)
        return Result(held.score, True, time_s=time_s, collision_warning=is_warning, tracks=held.output.tracks)

    def _check_clock(self) -> None:
        frames = self._frames_in_slot
        if len(self._recent) > 1:
            if frames > _FRAMES_IN_A_LATER_SLOT:
                raise FrameError(f"time_ns has stopped: it has not moved on by 0.1 s in {frames} frames")
            return
        step_ns = self._caller_clock.now_ns / frames
        if frames >= _FRAMES_IN_THE_FIRST_SLOT and step_ns < _FASTEST_STEP_NS:
            unit = "seconds" if step_ns < 1 else "milliseconds" if step_ns < 1000 else "microseconds"
            cause = f"seems to be in {unit}" if step_ns else "never changes, or is in seconds"
            raise FrameError(f"time_ns {cause}: give each frame's capture time in nanoseconds")
