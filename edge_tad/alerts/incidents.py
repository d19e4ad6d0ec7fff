"""Finds the incidents that are no crash: a vehicle that stands where traffic should flow, and a wrong-way driver.

A queue stands together, and at a red light no one gets past in the same direction. So a vehicle is reported when it
stands alone while others that come its way drive by, or when it stands for longer than any light stays red.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from edge_tad.arrays import Array
from edge_tad.perception.boxes import Traffic, box_iou, centres, sizes
from edge_tad.perception.patches import Snapshot, patch_distance
from edge_tad.video.pictures import HEIGHT, WIDTH

_AT_REST = 0.12  # sizes a second
_DRIVING = 1.0
_ARRIVAL = 1.5  # sizes that it was seen to drive; one that was parked from the start is no news
_IN_LANE_S = 15.0  # that a vehicle may stand where others have driven
_ASIDE_S = 30.0  # and where they have not: on a shoulder, or at a bus stop
_LEAST_PASSING = 3
_LEAST_THROUGH = 2
_ALONE_S = 180.0
_NEAR = 3.5  # sizes: two lanes to the side, or the next in a queue
_SAME_WAY = 0.8  # a cosine
_GONE = 0.6  # patch_distance to how it looked
_HIDDEN_S = 3.0  # a passing lorry may hide it this long
_LOOK_S = 0.5
_SIGHTED = 0.5  # a track that slipped off a vehicle stands on the bare road, and its look never changes either
_WAIT_S = 3.0  # a shorter stop is no wait
_HABIT = 2  # so many waits near a place make it one where vehicles wait
_MOST_STANDING = 48
_MOST_WAITS = 256
_MOST_PASSAGES = 2000
_EARLIER_LOOKS = 16

_CELL = 8  # pixels
_HEADINGS = 8  # eighths of a turn
_GRID = HEIGHT // _CELL, WIDTH // _CELL
_LEAST_SPEED = 0.7  # sizes a second, about 8 km/h: backing into a parking place is slower
_LEAST_VEHICLES = 6  # through a cell, before it has a direction
_ONE_WAY = 0.9  # of them went that way
_LEARNING_S = 20.0  # or the first platoon from a green light would own the road
_MEMORY = 200  # vehicles a cell, so that a lane that is turned round for good is learned again
_LEAST_TRAVEL = 2.5  # sizes that a wrong-way driver goes against the flow
_LEAST_S = 0.8
_TEACHING_TRAVEL = 1.5  # sizes; a shorter track may be a shadow or a mix-up
_LOST_S = 1.0


@dataclass
class _Standing:
    box_xyxy: Array
    heading: Array  # of unit length
    since_s: float
    seen_s: float
    look: Snapshot  # a frame that shows it
    patience_s: float
    passing: set[int] = field(default_factory=set)
    sighted: float = 0.0  # a running share of the looks in which the detector saw a vehicle there
    reported: bool = False


class StoppedVehicles:
    def __init__(self) -> None:
        self._looked_s = -np.inf
        self._came_from: dict[int, Array] = {}
        self._standing: list[_Standing] = []
        self._waits: deque[Array] = deque(maxlen=_MOST_WAITS)  # where vehicles stood and then drove on
        self._passages: deque[tuple[int, Array]] = deque(maxlen=_MOST_PASSAGES)  # a moving track, and its box
        self._earlier: deque[Snapshot] = deque(maxlen=_EARLIER_LOOKS)

    def forget_tracks(self) -> None:
        self._came_from.clear()

    def step(self, traffic: Traffic, time_s: float, step_s: float) -> list[tuple[float, Array]]:
        """Since when each stopped vehicle has stood, and its box."""
        speeds = np.hypot(*traffic.velocities.T)
        self._notice(traffic, speeds, time_s)
        driving = speeds > _DRIVING
        boxes = traffic.boxes_xyxy[driving]
        headings = traffic.velocities[driving] / speeds[driving, None]
        self._passages += zip(traffic.ids[driving].tolist(), boxes, strict=True)
        unpassed = [vehicle for vehicle in self._standing if len(vehicle.passing) < _LEAST_PASSING]
        for vehicle in unpassed if len(boxes) else ():
            passing = _near(vehicle.box_xyxy, boxes, _NEAR) & (headings @ vehicle.heading > _SAME_WAY)
            # Only those level with it: one that is still behind may be joining a queue.
            passing &= np.abs((centres(boxes) - centres(vehicle.box_xyxy[None])) @ vehicle.heading) < sizes(boxes) / 2
            vehicle.passing.update(traffic.ids[driving][passing].tolist())
        if time_s - self._looked_s >= _LOOK_S:
            self._looked_s = time_s
            self._look(traffic, speeds, time_s)
        return [(each.since_s, each.box_xyxy) for each in self._standing if each.reported]

    def _notice(self, traffic: Traffic, speeds: Array, time_s: float) -> None:
        """Vehicles that have just come to rest."""
        middles = centres(traffic.boxes_xyxy) - traffic.now.offset
        ids = traffic.ids.tolist()
        self._came_from = {
            track: self._came_from.get(track, middle) for track, middle in zip(ids, middles, strict=True)
        }
        ways = middles - np.array(list(self._came_from.values())).reshape(-1, 2)
        lengths = np.hypot(*ways.T)
        for index in np.flatnonzero((speeds < _AT_REST) & (lengths >= _ARRIVAL * sizes(traffic.boxes_xyxy))):
            box = traffic.boxes_xyxy[index]
            self._came_from[ids[index]] = middles[index]
            known = np.array([vehicle.box_xyxy for vehicle in self._standing]).reshape(-1, 4)
            if (
                len(known) < _MOST_STANDING
                and not (box_iou(box[None], known) > 0.3).any()
                and self._is_new(traffic, box)
            ):
                patience_s = _IN_LANE_S if self._driven_through(box, ids[index]) else _ASIDE_S
                self._standing.append(
                    _Standing(box.copy(), ways[index] / lengths[index], time_s, time_s, traffic.now, patience_s)
                )

    def _is_new(self, traffic: Traffic, box_xyxy: Array) -> bool:
        """Or a track has slipped onto a parked vehicle or a caption."""
        earlier = list(self._earlier)[::4]
        return bool(earlier) and patch_distance(traffic.now, box_xyxy[None], earlier).max() > _GONE

    def _driven_through(self, box_xyxy: Array, own: int) -> bool:
        tracks = np.array([track for track, _ in self._passages])
        boxes = np.array([box for _, box in self._passages])
        through = set(tracks[box_iou(box_xyxy[None], boxes.reshape(-1, 4))[0] > 0.35].tolist())
        return len(through - {own}) >= _LEAST_THROUGH

    def _look(self, traffic: Traffic, speeds: Array, time_s: float) -> None:
        """A track does not last through minutes of passing traffic, so each vehicle is known by its look."""
        for vehicle in self._standing:
            box = vehicle.box_xyxy + np.tile(traffic.now.offset - vehicle.look.offset, 2)
            if (change := patch_distance(traffic.now, box[None], [vehicle.look])[0, 0]) < _GONE:
                vehicle.seen_s = time_s
            sighted = (box_iou(box[None], traffic.boxes_xyxy[speeds < _DRIVING / 2]) > 0.5).any()
            vehicle.sighted += 0.1 * (sighted - vehicle.sighted)
            if sighted and change < _GONE / 4:  # it follows the light
                vehicle.box_xyxy = box
                vehicle.look = traffic.now
        self._earlier.append(traffic.now)
        gone = [vehicle for vehicle in self._standing if time_s - vehicle.seen_s > _HIDDEN_S]
        self._waits += [each.box_xyxy for each in gone if _WAIT_S < each.seen_s - each.since_s < _ALONE_S]
        self._standing = [vehicle for vehicle in self._standing if time_s - vehicle.seen_s <= _HIDDEN_S]
        for vehicle in self._standing:
            if not vehicle.reported and vehicle.seen_s == time_s and time_s - vehicle.since_s >= vehicle.patience_s:
                vehicle.reported = self._is_stranded(vehicle, traffic.boxes_xyxy[speeds < _DRIVING / 2], time_s)

    def _is_stranded(self, vehicle: _Standing, slow_xyxy: Array, time_s: float) -> bool:
        box = vehicle.box_xyxy
        others = slow_xyxy[box_iou(box[None], slow_xyxy)[0] < 0.3]
        in_a_queue = _near(box, others, _NEAR).sum() > 1  # one other may have stopped to help, or been hit
        habitual = _near(box, np.array(self._waits).reshape(-1, 4), _NEAR / 2).sum() >= _HABIT
        passed = len(vehicle.passing) >= _LEAST_PASSING
        long = time_s - vehicle.since_s >= _ALONE_S
        return (
            vehicle.sighted > _SIGHTED and not in_a_queue and bool((passed and long) if habitual else (passed or long))
        )


def _near(box_xyxy: Array, others_xyxy: Array, reach: float) -> Array:
    """Close by on the road, and so of a like size in the picture."""
    size = sizes(box_xyxy[None])
    close = np.linalg.norm(centres(others_xyxy) - centres(box_xyxy[None]), axis=1) < reach * size
    return close & (np.abs(np.log(sizes(others_xyxy) / size)) < 0.7)


@dataclass
class _Journey:
    seen_s: float
    travel: float = 0.0
    places: dict[tuple[int, int], int] = field(default_factory=dict)  # its heading in each cell that it drove through
    against: float = 0.0  # sizes
    since_s: float = 0.0
    finding: tuple[float, Array] | None = None


class WrongWayDrivers:
    def __init__(self) -> None:
        self._votes = np.zeros((*_GRID, _HEADINGS), np.float32)
        self._journeys: dict[int, _Journey] = {}
        self._watched_s = 0.0

    def forget_tracks(self) -> None:
        self._journeys.clear()

    def step(self, traffic: Traffic, time_s: float, step_s: float) -> list[tuple[float, Array]]:
        """Since when each wrong-way driver has gone against the flow, and its box when it was noticed."""
        self._watched_s += step_s
        speeds = np.hypot(*traffic.velocities.T)
        moving = speeds > _LEAST_SPEED
        boxes = traffic.boxes_xyxy[moving]
        across, down = traffic.velocities[moving].T
        headings = np.round(np.arctan2(down, across) / (2 * np.pi) * _HEADINGS).astype(int) % _HEADINGS
        # A vehicle drives through the cells under the middle of its box. Its rim overhangs the next lane.
        middles = centres(boxes)
        reach = sizes(boxes)[:, None] / 6
        spans = np.clip(np.hstack([middles - reach, middles + reach]) // _CELL, 0, np.tile(_GRID[::-1], 2) - 1).astype(
            int
        )
        each = zip(traffic.ids[moving].tolist(), boxes, spans.tolist(), headings.tolist(), speeds[moving], strict=True)
        for track, box, (left, top, right, bottom), heading, speed in each:
            journey = self._journeys.setdefault(track, _Journey(time_s))
            journey.seen_s = time_s
            journey.travel = journey.travel + speed * step_s
            journey.places |= {(y, x): heading for y in range(top, bottom + 1) for x in range(left, right + 1)}
            if not journey.against:
                journey.since_s = time_s
            verdict = self._verdict((top + bottom) // 2, (left + right) // 2, heading)
            journey.against = max(journey.against + verdict * speed * step_s, 0)
            if not journey.finding and journey.against >= _LEAST_TRAVEL and time_s - journey.since_s >= _LEAST_S:
                journey.finding = journey.since_s, box
        for track in [track for track, journey in self._journeys.items() if time_s - journey.seen_s > _LOST_S]:
            self._learn(self._journeys.pop(track))
        return [journey.finding for journey in self._journeys.values() if journey.finding]

    def one_way_cells(self) -> tuple[Array, Array]:
        """The middles of every third cell in which traffic goes one way, and that way as a unit vector."""
        votes = self._votes[::3, ::3]
        angles = np.arange(_HEADINGS) * 2 * np.pi / _HEADINGS
        totals = votes.sum(axis=2)
        means = votes @ np.column_stack([np.cos(angles), np.sin(angles)]) / np.maximum(totals, 1)[..., None]
        lengths = np.linalg.norm(means, axis=2)
        rows, columns = np.nonzero((totals >= _LEAST_VEHICLES) & (lengths > 0.7))
        return (np.column_stack([columns, rows]) * 3 + 0.5) * _CELL, means[rows, columns] / lengths[rows, columns, None]

    def _verdict(self, row: int, column: int, heading: int) -> float:
        """Above 0 against the flow, 0 where too little is known, and below 0 where others have gone this way too."""
        votes = self._votes[row, column].tolist()
        votes = votes[heading:] + votes[:heading]
        if (total := sum(votes)) < _LEAST_VEHICLES or self._watched_s < _LEARNING_S:
            return 0
        return 1 if sum(votes[3:6]) >= _ONE_WAY * total else -2

    def _learn(self, journey: _Journey) -> None:
        """Only once it has left, or a vehicle would vouch for itself. One that raised an alert counts for little."""
        if journey.travel >= _TEACHING_TRAVEL:
            rows, columns = np.array(list(journey.places)).T
            self._votes[rows, columns, list(journey.places.values())] += 0.5 if journey.finding else 1
            cells = self._votes[rows, columns]
            self._votes[rows, columns] = cells * np.minimum(_MEMORY / cells.sum(axis=1, keepdims=True), 1)
