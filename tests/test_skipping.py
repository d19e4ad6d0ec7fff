from functools import partial

import numpy as np
import pytest
from filming import drive, ended, feed, junction, noisy
from msgspec import structs

from edge_tad import Detector
from edge_tad.inference.backends import Port, Runner, cpu_backend
from edge_tad.inference.manifest import Calibration
from edge_tad.perception.yolo import Yolo
from edge_tad.scorers.tgu import TguScorer
from edge_tad.scorers.tthf import TthfScorer


def both_ways(detector, frames):
    return [
        (results := feed(stream := detector.stream(skip=skip), frames), ended(stream, results))
        for skip in (False, True)
    ]


def test_a_still_street_is_skipped_and_the_crash_after_it_is_the_same(fixed):
    random = np.random.default_rng(0)
    frames = [noisy(junction()[0], random, 1) for _ in range(80)] + junction()
    (every, (wanted,)), (results, (found,)) = both_ways(fixed, frames)
    assert not any(result.skipped for result in every + results[:40] + results[82:])
    assert np.mean([result.skipped for result in results[41:80]]) > 0.7
    assert all(result.valid for result in results[10:])
    assert found.alert_s == pytest.approx(wanted.alert_s, abs=0.11)


def with_levels(detector, *levels, scorers=None):
    manifest = structs.replace(detector.manifest, calibration=Calibration(*levels, "a test's"))
    return Detector(manifest, scorers or detector._scorers, detector.backend)


@pytest.mark.parametrize("onset", [12, 13, 14])
def test_tgu_net_skips_calm_frames_and_alerts_at_the_same_one(untrained, onset):
    random = np.random.default_rng(0)
    frames = [noisy(junction()[50], random, 60 if onset <= index < onset + 2 else 1) for index in range(28)]
    detector = with_levels(Detector.of(untrained["tgu"]), -39, -31, -20, -10)
    (_, (wanted,)), (results, (found,)) = both_ways(detector, frames)
    assert [result.skipped for result in results[4:10]] == [False, True, True] * 2
    assert (found.alert_s, found.end_s) == (wanted.alert_s, wanted.end_s)
    assert results[-1].strength < -35 and not any(result.skipped for result in results[onset + 2 :])


class WanderingBox(Runner):
    """Stands in for YOLO11. Its one box lies where the brightness of a corner says, so each frame's is its own."""

    inputs = (Port("images", (1, 96, 160, 3), "uint8"),)
    runs = 0

    def run(self, images):
        self.runs += 1
        cells = np.zeros((1, 14, 1), np.float32)
        cells[0, :5, 0] = 20 + images[0, 0, 0, 0] // 2, 48, 8, 40, 0.9
        return [cells]


@pytest.mark.parametrize("onset", [15, 16, 17])
def test_tgu_net_goes_back_for_yolos_boxes_so_that_a_score_which_is_not_calm_is_exact(untrained, onset):
    random = np.random.default_rng(0)
    frames = [noisy(junction()[50], random, 60 if index >= onset else 1) for index in range(22)]
    for index, image in enumerate(frames):
        image[:16, :16] = 40 * (index % 5)
    loaded = Detector.of(untrained["tgu"])
    predictor = untrained["tgu"].load("predictor", cpu_backend())
    outcomes = []
    for skip in (False, True):
        runner = WanderingBox()
        scorers = partial(TguScorer, loaded.manifest, predictor, partial(Yolo, runner))
        stream = with_levels(loaded, -39, -31, -20, -10, scorers=scorers).stream(skip=skip)
        reused = np.empty_like(frames[0])  # as a camera's buffer is
        results = feed(stream, (np.copyto(reused, image) or reused for image in frames))
        outcomes.append((runner.runs, [(result.raw, result.strength) for result in results[onset + 2 :]]))
    (all_runs, wanted), (runs, found) = outcomes
    assert found == wanted and runs < all_runs


def test_tthf_skips_only_while_calm(untrained):
    loaded = Detector.of(untrained["tthf"])
    for levels, skipped in (((20, 21, 22, 23), [False, True, True, False]), ((-23, -22, -21, -20), [False] * 4)):
        results = feed(with_levels(loaded, *levels).stream(), drive()[:5])
        assert [result.skipped for result in results[1:]] == skipped


class RisingScore(Runner):
    """Stands in for TTHF's temporal graph. It knows each frame by the brightness of a corner."""

    def __init__(self, onset):
        self.onset = onset
        self.pairs = []

    def run(self, earlier, _pooled, _patches, image, *_features):
        pair = [int(each[0, 0, 0, 0]) // 8 for each in (earlier, image)]
        self.pairs.append(pair)
        score = np.clip(0.2 * (pair[1] - self.onset), 0.05, 0.95)
        return [np.array([score]), np.ones((1, 2)), np.eye(4)[:1]]


@pytest.mark.parametrize("onset", [9, 10, 11])
def test_tthf_pairs_a_frame_with_the_skipped_one_before_it_and_alerts_at_the_same_one(untrained, onset):
    frames = [image.copy() for image in drive()[:24]]
    for index, image in enumerate(frames):
        image[:40, :40] = 8 * index + 4
    loaded = Detector.of(untrained["tthf"])
    temporal = RisingScore(onset)
    scorers = partial(TthfScorer, loaded.manifest, untrained["tthf"].load("image_encoder", cpu_backend()), temporal)
    (_, (wanted,)), (results, (found,)) = both_ways(with_levels(loaded, -3, 0, 1, 2, scorers=scorers), frames)
    assert sum(result.skipped for result in results) >= 6
    assert all(later == earlier + 1 for earlier, later in temporal.pairs)
    assert found.alert_s == pytest.approx(wanted.alert_s, abs=0.11)
