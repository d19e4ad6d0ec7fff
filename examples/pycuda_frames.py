"""Scores NV12 frames that are already in GPU memory, as a hardware decoder or a camera's ISP leaves them.

Usage: python examples/pycuda_frames.py VIDEO
"""

import sys

import av
import pycuda.autoprimaryctx  # noqa: F401  # not pycuda.autoinit: its own context is one that TensorRT cannot share
from pycuda import gpuarray

from edge_tad import Detector

stream = Detector.load("fixed").stream()
with av.open(sys.argv[1]) as video:
    for frame in video.decode(video=0):
        on_gpu = gpuarray.to_gpu(frame.to_ndarray(format="nv12"))  # stands in for your own pipeline
        for event in stream.update(on_gpu, round(frame.time * 1e9), pixel_format="nv12").events:
            print(event.type, event.alert_s)
stream.close()
