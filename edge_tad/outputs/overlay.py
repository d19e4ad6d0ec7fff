"""Pictures for people: upright, of a handy size, with the event's box on them."""

import cv2

from edge_tad.arrays import Array
from edge_tad.events import Box
from edge_tad.video.picture import Picture
from edge_tad.video.views import View, rendered

RED = (40, 40, 235)


def upright(picture: Picture, longest: int) -> Array:
    """BGR, at its true aspect, with even sides of at most `longest`."""
    sides = (picture.size[0] * picture.pixel_aspect, picture.size[1])[:: -1 if picture.quarter_turns % 2 else 1]
    width, height = (max(2, round(side * min(longest / max(sides), 1) / 2) * 2) for side in sides)
    return rendered(picture.bgr(), picture.quarter_turns, (0, 0), View(width, height, "bgr"))


def boxed(image: Array, box_xyxy: Box | None) -> Array:
    """Draws on `image` itself."""
    if box_xyxy:
        left, top, right, bottom = (
            round(share * side) for share, side in zip(box_xyxy, image.shape[1::-1] * 2, strict=True)
        )
        cv2.rectangle(image, (left - 3, top - 3), (right + 3, bottom + 3), RED, max(2, len(image) // 240))
    return image


def jpeg(image: Array) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
