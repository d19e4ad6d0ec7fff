from itertools import count

import cv2
import numpy as np
import onnx
import pytest
from filming import junction, texture
from onnx import helper, numpy_helper

from edge_tad import Detector, ModelError
from edge_tad.inference.backends import cpu_backend
from edge_tad.perception.boxes import VEHICLE, Detections
from edge_tad.perception.camera_motion import ShakeEstimator
from edge_tad.perception.patches import Snapshot, blur_levels, new_shares
from edge_tad.perception.tracker import ACROSS, DOWN, Tracker
from edge_tad.perception.yolo import Yolo
from edge_tad.video.frames import Preprocessor
from edge_tad.video.pictures import ArrayPicture


def constant_graph(path, output):
    """Takes a 64 x 64 image, and always answers `output`."""
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["mean"], keepdims=0),
        helper.make_node("Mul", ["mean", "zero"], ["nothing"]),
        helper.make_node("Add", ["nothing", "answer"], ["output"]),
    ]
    ports = [helper.make_tensor_value_info(n, 1, s) for n, s in (("images", (1, 3, 64, 64)), ("output", output.shape))]
    weights = [numpy_helper.from_array(np.float32(value), name) for name, value in (("zero", 0), ("answer", output))]
    graph = helper.make_graph(nodes, "constant", ports[:1], ports[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.mark.parametrize("family", ["yolo11", "yolox"])
def test_each_yolo_familys_boxes_land_on_the_canvas(tmp_path, family):
    if family == "yolo11":
        output = np.zeros((1, 84, 84))
        output[0, :4, :2], output[0, 4 + 2, 0], output[0, 4 + 16, 1] = np.c_[[32, 18, 16, 8]], 0.9, 0.9  # a car, a dog
    else:
        output = np.zeros((1, 84, 85))
        output[0, 2 * 8 + 4, [0, 1, 2, 3, 4, 5 + 2]] = 0, 0.25, np.log(2), 0, 1, 0.9  # row 2, column 4, stride 8
    yolo = Yolo.load(constant_graph(tmp_path / "yolo.onnx", output), cpu_backend())
    found = yolo.find(Preprocessor().frame(ArrayPicture(junction()[0], "bgr"), 0))  # 16:9, so it fills 64 x 36
    np.testing.assert_allclose(found.boxes_xyxy, [[24 * 6, 14 * 256 / 36, 40 * 6, 22 * 256 / 36]], atol=0.01)
    assert found.kinds.tolist() == [VEHICLE]


def test_a_file_that_is_no_yolo_graph_is_refused_with_the_cause(tmp_path):
    (tmp_path / "text.onnx").write_text("hello")
    constant_graph(tmp_path / "classifier.onnx", np.zeros((1, 1000)))
    causes = {"text.onnx": "cannot load", "classifier.onnx": "neither", "yolo.pt": "export", "gone.onnx": "No such"}
    for name, cause in causes.items():
        with pytest.raises(ModelError, match=f"{name}: .*{cause}"):
            Detector.load("fixed", detector=tmp_path / name)


@pytest.mark.parametrize("seed", range(8))
def test_a_track_measures_velocity_through_jittery_and_missing_boxes_and_sees_a_stop_at_once(seed):
    random = np.random.default_rng(seed)
    tracker = Tracker(sure_score=0.4, ids=count())
    step, place = np.array([random.integers(4, 8), random.integers(-3, 4)]), np.array([40, 110])
    for index in range(21):
        place = place + step * (index < 20)
        gray = texture(1)[:256, :384] // 4
        gray[place[1] : place[1] + 30, place[0] : place[0] + 40] = texture(2, 128)[:30, :40]
        boxes = np.r_[place, place + np.array([40, 30])][None] + random.normal(0, 1.5, (1, 4))
        kept = slice(0 if 10 <= index < 14 else 1)
        found = Detections(boxes[kept].astype("f4"), np.ones(1, "f4")[kept], np.full(1, VEHICLE)[kept])
        (track,) = tracker.step(blur_levels(gray), 0.1, np.zeros(2), found, motion=None)
        if index == 19:
            np.testing.assert_allclose(track["velocity"], step * 10, atol=4)
    assert track["id"] == 0
    assert np.hypot(*track["past"][0, [ACROSS, DOWN]]) < np.hypot(*track["past"][1, [ACROSS, DOWN]]) / 3


def snapshot(gray, number=0, offset=(0, 0)):
    return Snapshot(number, blur_levels(gray), np.array(offset, float), float(gray.mean()))


@pytest.mark.parametrize("seed", range(8))
def test_a_wreck_is_new_in_its_place_and_a_pole_in_passing_traffic_is_not(seed):
    random = np.random.default_rng(seed)
    road = np.full((256, 384), 90, np.uint8)
    road[100:140, 195:205] = 230  # the pole

    def with_traffic(left):
        gray = road.copy()
        gray[100:140, left : left + 15] = random.integers(0, 40)
        return gray

    earlier = [snapshot(with_traffic(left), number) for number, left in enumerate((180, 205))]
    wreck = road.copy()
    wreck[100:140, 180:220] = random.integers(140, 180, (40, 40))
    box, both = np.array([[180, 100, 220, 140]], np.float32), np.ones((1, 2), bool)
    assert new_shares(snapshot(wreck), box, earlier, both) > 0.7
    assert new_shares(snapshot(road), box, earlier, both) < 0.1
    assert new_shares(snapshot(road // 3 * 2), box, [snapshot(road)], both[:, :1]) == 0  # the exposure fell
    assert new_shares(snapshot(np.roll(road, 6, 1), offset=(6, 0)), box, [snapshot(road)], both[:, :1]) == 0


@pytest.mark.parametrize("seed", range(4))
def test_wind_moves_the_camera_and_a_crowd_that_fills_most_of_the_view_does_not(seed):
    random = np.random.default_rng(seed)
    street = cv2.GaussianBlur(random.integers(0, 255, (256, 384), np.uint8), (0, 0), 2)
    street = cv2.normalize(street, None, 0, 255, cv2.NORM_MINMAX)
    crowd = street.copy()
    for lane, left in enumerate(range(0, 240, 48)):
        crowd[:, left : left + 48] = np.roll(street[:, left : left + 48], 1 + lane, axis=0)

    def shift(later):
        estimator = ShakeEstimator()
        return [estimator.step(gray, np.zeros((0, 4))) for gray in (street, later)][-1]

    np.testing.assert_allclose(shift(np.roll(street, (1, -2), (0, 1))), [-2, 1], atol=0.1)
    np.testing.assert_array_equal(shift(crowd), 0)
