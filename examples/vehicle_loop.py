"""Scores a camera's frames and puts the result on a CAN bus. A file stands in for the camera.

Usage: python examples/vehicle_loop.py VIDEO [INTERFACE CHANNEL]
"""

import sys

import av
import can

from edge_tad import Detector
from edge_tad.outputs.can_bus import CanOutput


def main(video: str, interface: str = "virtual", channel: str = "can0") -> None:
    stream = Detector.load("dashcam").stream("front")
    with av.open(video) as camera, can.Bus(channel, interface) as bus, CanOutput(bus) as output:
        for frame in camera.decode(video=0):
            result = stream.update(frame.to_ndarray(format="nv12"), round(frame.time * 1e9), pixel_format="nv12")
            output.publish(result)
            for event in result.events:
                print(event.type, event.alert_s)
    stream.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
