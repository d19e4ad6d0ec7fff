"""A ROS 2 node: images in on `image`; out go `score`, which is NaN while it is not valid, and `events` as JSON.

Usage: python examples/ros2_node.py --ros-args -r image:=/front/image_raw -p model:=dashcam
"""

import json
import math
from time import monotonic

import numpy as np
import rclpy
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from std_msgs.msg import Float32, String

from edge_tad import Detector

FORMATS = {"bgr8": ("bgr", 3), "rgb8": ("rgb", 3), "mono8": ("gray", 1)}
STALE_S = 0.25


class AccidentNode(Node):
    def __init__(self) -> None:
        super().__init__("edge_tad")
        self.stream = Detector.load(self.declare_parameter("model", "dashcam").value).stream()
        self.scores, self.events = (
            self.create_publisher(Float32, "score", 1),
            self.create_publisher(String, "events", 10),
        )
        self.scored_s = -math.inf
        self.create_subscription(Image, "image", self.on_image, qos_profile_sensor_data)
        self.create_timer(0.1, self.on_timer)

    def on_image(self, message: Image) -> None:
        if message.encoding not in FORMATS:
            self.get_logger().error(f"{message.encoding} is not one of {', '.join(FORMATS)}", once=True)
            return
        pixel_format, channels = FORMATS[message.encoding]
        rows = np.frombuffer(message.data, np.uint8).reshape(message.height, message.step)
        image = rows[:, : message.width * channels].reshape(message.height, message.width, channels)
        result = self.stream.update(
            image, message.header.stamp.sec * 10**9 + message.header.stamp.nanosec, pixel_format
        )
        if result.sampled:
            self.scored_s = monotonic()
            self.scores.publish(Float32(data=result.score if result.valid else math.nan))
        for event in result.events:
            self.events.publish(String(data=json.dumps(event.to_dict())))

    def on_timer(self) -> None:
        if monotonic() - self.scored_s > STALE_S:
            self.scores.publish(Float32(data=math.nan))


if __name__ == "__main__":
    rclpy.init()
    rclpy.spin(AccidentNode())
