"""Launches `resample.cu`. `edge_tad_kernels.h` explains each field."""

import ctypes
from collections.abc import Iterable

import numpy as np

from edge_tad.cuda.driver import the_gpu
from edge_tad.cuda.kernels import THREADS, launch
from edge_tad.cuda.memory import DeviceArray

_FORMATS = ("bgr", "rgb", "gray", "nv12")


class Axis(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("first", "cells", "cell", "size", "padded")),
        ("support", ctypes.c_float),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("source", "chroma", "target")),
        *((name, ctypes.c_longlong) for name in ("row_stride", "column_stride", "channel_stride")),
        *((name, Axis) for name in ("across", "down")),
        *((name, ctypes.c_int) for name in ("source_format", "target_format", "padding")),
    )


def resample(
    image: DeviceArray, formats: tuple[str, str], quarter_turns: int, axes: Iterable[Axis], padding: int = 0
) -> DeviceArray:
    """`formats` are the image's and the result's.

    The axes, across and down, describe the image once it is upright. NV12 already is.
    """
    across, down = axes
    (rows, columns), channels = image.shape[:2], (*image.shape, 1)[2]
    row_stride, column_stride, channel_stride = (*(image.strides or (columns * channels, channels, 1)), 0)[:3]
    source, chroma = image.pointer, image.pointer + rows * 2 // 3 * row_stride
    for _ in range(quarter_turns):
        source += (columns - 1) * column_stride
        rows, columns, row_stride, column_stride = columns, rows, -column_stride, row_stride
    target = DeviceArray.empty((down.padded, across.padded, *([] if formats[1] == "gray" else [3])), np.uint8)
    strides = row_stride, column_stride, channel_stride
    job = _Job(source, chroma, target.pointer, *strides, across, down, *map(_FORMATS.index, formats), padding)
    with the_gpu() as gpu:
        launch("resample", (-(-down.padded * across.padded // THREADS), 1), job, gpu.queue)
        gpu.queue.wait()
    return target
