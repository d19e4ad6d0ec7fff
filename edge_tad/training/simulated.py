"""Films made-up junctions from cameras in many places."""

from collections.abc import Iterator

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.demo.drawing import Lens, draw_cars, draw_street
from edge_tad.demo.traffic import Car
from edge_tad.training.junctions import LENGTH_S, STEP_S
from edge_tad.video.picture import ArrayPicture
from edge_tad.video.recording import Shot
from edge_tad.video.sampling import PERIOD_S

_SIZE = (480, 320)


def filmed(drives: list[Array], random: np.random.Generator) -> Iterator[Shot]:
    around = random.uniform(18, 45) * np.exp(1j * random.uniform(0, 2 * np.pi))
    eye = around.real, around.imag, abs(around) * random.uniform(0.25, 0.8)
    lens = Lens(eye, random.normal(0, 3, 2).tolist(), random.uniform(300, 620), _SIZE)
    street, blur, noise = draw_street(lens), random.uniform(0.3, 1.1), random.normal(0, 2, (5, *_SIZE[::-1]))
    colours = np.clip(
        random.uniform(30, 235, (len(drives), 1)) + random.normal(0, 15, (len(drives), 3)), 0, 255
    ).tolist()
    fps = random.choice([30, 25, random.uniform(12, 25)])  # a slow camera's frames come at uneven steps
    for step in range(round(LENGTH_S / PERIOD_S)):
        index = round(int(step * PERIOD_S * fps + 1e-6) / fps / STEP_S)
        cars = [
            Car(x, y, heading, tuple(colour))
            for (x, y, heading), colour in zip((d[index] for d in drives), colours, strict=True)
        ]
        image = draw_cars(street, [car for car in cars if np.hypot(car.x, car.y) < 60], lens)
        gray = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), (5, 5), blur) + noise[step % len(noise)]
        yield Shot(ArrayPicture(gray.clip(0, 255).astype(np.uint8), "gray"), round(step * PERIOD_S * 1e9))
