"""Where each car of the demo is at each moment. Lengths are metres from the junction's middle; x is east."""

from dataclasses import dataclass

import numpy as np

IMPACT_S = 6.0
_GRIP = 6.5  # metres a second, each second, of sliding tyres
_LANE = 1.9

Colour = tuple[int, int, int]  # blue, green, red


@dataclass(frozen=True)
class Car:
    x: float
    y: float
    heading: float  # radians anticlockwise from east
    colour: Colour


def cars_at(time_s: float, crash: bool) -> list[Car]:
    """Traffic flows east and west. With `crash`, a car from the south jumps the lights."""
    cars = [
        Car(11 * (time_s - 1.2), -_LANE, 0, (200, 200, 205)),
        Car(-10 * (time_s - 0.6), _LANE, np.pi, (60, 55, 50)),
        Car(-11 * (time_s - 3.2), _LANE, np.pi, (60, 150, 190)),
        Car(11 * (time_s - 3.6), -_LANE, 0, (90, 110, 70)),
        Car(-_LANE, 11.5, -np.pi / 2, (225, 225, 225)),  # waits at the lights
    ]
    since_s = time_s - IMPACT_S
    eastbound, northbound = ((-1.2, -_LANE), 0.0, (45, 45, 190)), ((_LANE, -2.9), np.pi / 2, (215, 190, 170))
    if not crash:
        return [*cars, _driving(*eastbound, 12 * since_s), _driving(*northbound, 10 * (since_s - 2))]
    if since_s < 0:
        return [*cars, _driving(*eastbound, 12 * since_s), _driving(*northbound, 10 * since_s)]
    # They share their momentum, slide off together, and spin.
    return [*cars, _sliding(*eastbound, (5.2, 3.4), 0.9, since_s), _sliding(*northbound, (6.8, 5.6), -0.8, since_s)]


def _driving(place: tuple[float, float], heading: float, colour: Colour, metres: float) -> Car:
    return Car(place[0] + metres * np.cos(heading), place[1] + metres * np.sin(heading), heading, colour)


def _sliding(
    place: tuple[float, float],
    heading: float,
    colour: Colour,
    velocity: tuple[float, float],
    spin: float,
    since_s: float,
) -> Car:
    lasts_s = float(np.hypot(*velocity)) / _GRIP
    done = 1 - (1 - min(since_s / lasts_s, 1)) ** 2
    x, y = np.add(place, np.multiply(velocity, done * lasts_s / 2))
    return Car(x, y, heading + spin * done, colour)
