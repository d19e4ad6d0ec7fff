"""What a dashcam makes of the seconds after a candidate: its own vehicle's, or another's."""

import cv2
import numpy as np
import pytest
from filming import drive, ended, feed, junction, noisy, texture

from edge_tad.scorers.impact_features import AFTERMATH_FEATURES


def pulling_up(frames, stands_from):
    """As if the camera braked evenly towards the scene, and stood from that frame on."""
    height, width = frames[0].shape[:2]
    for index, image in enumerate(frames):
        zoom = cv2.getRotationMatrix2D((width / 2, height / 2), 0, 0.999 ** max(stands_from - index, 0) ** 2)
        yield cv2.warpAffine(image, zoom, (width, height), borderMode=cv2.BORDER_REFLECT)


@pytest.mark.parametrize("crash", [True, False])
def test_a_dashcam_that_has_just_pulled_up_sees_a_crash_between_others_and_takes_no_stop_for_one(dashcam, crash):
    stream = dashcam.stream()
    results = feed(stream, pulling_up(junction(crash)[25:], stands_from=30))
    weighed = ["wreck" in each.output.rows for result in results[:16] for each in result.observations if each.output]
    assert weighed and not any(weighed)
    labels = [event.label for event in ended(stream, results) if event.type == "accident"]
    assert labels == ["collision between others"] * crash


@pytest.mark.parametrize(("lit_columns", "unconfirmed"), [(384, 0), (16, 1)])
def test_a_nearly_black_picture_confirms_no_stop(dashcam, lit_columns, unconfirmed):
    is_lit = np.abs(np.arange(384) - 191.5)[:, None] < lit_columns / 2
    results = feed(dashcam.stream(), [image * is_lit for image in drive()[20:65]])
    (row,) = results[-1].observations[-1].output.rows["aftermath"]
    assert row[AFTERMATH_FEATURES.index("unconfirmed")] == unconfirmed


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_knock_that_turns_the_dashcam_is_no_cut_and_its_history_is_kept(dashcam, is_cut):
    road = texture(0)[:216, :384]
    later = texture(1)[:216, :384] if is_cut else texture(0)[20:236, :384]
    random = np.random.default_rng(0)
    results = feed(
        dashcam.stream(), [noisy(image[..., None], random) for image in [road] * 15 + [later] * 5], pixel_format="gray"
    )
    assert (results[14].valid, results[-1].valid) == (True, not is_cut)
