"""A live camera learns where its traffic usually stops."""

import numpy as np
import pytest
from filming import ended, feed, junction
from stage import InProcess, gone, site_file
from test_incidents import NEAR_LANE, filmed, pausing

from edge_tad import EdgeTadError
from edge_tad.perception import stop_map
from edge_tad.perception.boxes import Traffic, centres
from edge_tad.perception.stop_map import StopMap

STOP_LINE = np.array([[200.0, 100.0]])  # on the canvas


def visits(cars, drives=True, crash_at_s=None):
    """A map that saw each car drive up to STOP_LINE for 3 s and wait there for 3 s, and then 12 s of an empty road."""
    learning = StopMap()
    for index in range(60 * cars + 120):
        car, frame = divmod(index, 60)
        behind = 5 * max(30 - frame, 0) * drives
        box = np.tile(STOP_LINE - [behind, 0], 2) + np.array([-15, -10, 15, 10])
        velocity = np.array([[2.0 * (behind > 0), 0]])
        seen = slice(int(car < cars))
        traffic = Traffic(np.array([car])[seen], box[seen], velocity[seen], now=None)
        learning.step(traffic, index / 10, is_accident=index / 10 == crash_at_s)
    return learning


def usual_everywhere():
    learning = StopMap()
    learning.counts[:] = 20
    return learning.to_bytes()


def test_each_arrival_at_a_stop_line_counts_once_and_only_there():
    learned = visits(cars=5)
    assert learned.stops_at(np.array([*STOP_LINE, [120, 100]])) == pytest.approx([5, 0], abs=0.05)
    assert learned.usual_places == 1


def test_a_car_that_was_never_seen_to_drive_teaches_nothing():
    assert not visits(cars=5, drives=False).counts.any()


def test_a_stop_teaches_nothing_if_an_accident_is_found_seconds_later():
    assert visits(cars=1).counts.any()
    assert not visits(cars=1, crash_at_s=9.0).counts.any()


def test_a_stream_learns_where_a_car_waits_and_not_where_a_wreck_does(fixed, monkeypatch):
    monkeypatch.setattr(stop_map, "_DELAY_S", 0.2)
    stream = fixed.stream()
    results = feed(stream, filmed(lambda time_s: [pausing(time_s, NEAR_LANE, 0, 4, 99)], 7))
    (car,) = results[-1].tracks
    place = centres(np.array([car.box_xyxy])) * [384, 256]
    assert StopMap(stream.learned()).stops_at(place) == pytest.approx([1], abs=0.01)

    stream = fixed.stream()
    assert [event.type for event in ended(stream, feed(stream, junction()[45:]))] == ["accident"]
    assert not any(stream.learned())


def test_what_was_learned_carries_over_and_makes_a_stop_there_less_suspect(fixed):
    streams = fixed.stream(), fixed.stream(learned=usual_everywhere())
    fresh, taught = (feed(stream, junction()[45:80])[-1].strength for stream in streams)
    assert taught < fresh - 1
    assert StopMap(streams[1].learned()).counts.min() > 19


def test_a_change_of_view_forgets_it(fixed):
    stream = fixed.stream(learned=usual_everywhere())
    other_view = [np.ascontiguousarray(image[::-1]) for image in junction()[12:20]]
    assert [event.type for event in ended(stream, feed(stream, junction()[:12] + other_view))] == ["camera_moved"]
    assert not any(stream.learned())


@pytest.mark.parametrize("learned", [b"", b"short", b"\xff" * len(StopMap().to_bytes()), "a" * 3072, 7])
def test_anything_else_than_what_a_stream_learned_is_refused(fixed, learned):
    with pytest.raises(EdgeTadError, match=r"Stream\.learned"):
        fixed.stream(learned=learned)


def test_watch_keeps_it_for_each_camera_over_a_restart(closing, tmp_path):
    site = site_file(tmp_path, {name: {"source": gone(), "kind": "fixed"} for name in ("north", "south")})
    before = InProcess(site)
    before.supervisor.cameras[0]._stream.stop_map.restore(visits(cars=5).to_bytes())
    before.close()
    north, south = (camera.scene()["learned"]["words"] for camera in closing(InProcess(site)).supervisor.cameras)
    assert north.endswith("stop often: 1.") and south.endswith("stop often: 0.")
