"""Launches `masked_psnr.cu`."""

import ctypes

import numpy as np

from edge_tad.arrays import Array
from edge_tad.cuda.driver import the_gpu
from edge_tad.cuda.kernels import launch
from edge_tad.cuda.memory import DeviceArray, Transfers

_TILES = 64
_TYPES = {np.dtype(np.uint8): 0, np.dtype(np.float16): 1, np.dtype(np.float32): 2}


class _Job(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("predicted", "truth", "boxes", "mask", "partials", "arrivals", "results")
        ),
        *(
            (name, ctypes.c_int)
            for name in ("predicted_type", "truth_type", "height", "width", "channels", "box_count")
        ),
    )


def masked_psnr(predicted: DeviceArray, true: DeviceArray, boxes_xyxy: Array, mask: DeviceArray | None = None) -> Array:
    """One row a frame: the squared error, the count of values, the PSNR in dB, and then the error in each box.

    Frames are contiguous (batch, height, width, channels), boxes (batch, n, 4), and a mask (batch, height, width).
    """
    batch, count = boxes_xyxy.shape[:2]
    if predicted.shape != true.shape or true.shape[0] != batch or (mask and mask.shape != true.shape[:3]):
        raise ValueError("the frames, the boxes and the mask should be of one batch and size")
    partials, results = (
        DeviceArray.empty((batch, _TILES, 2), np.float64),
        DeviceArray.empty((batch, 3 + count), np.float64),
    )
    with the_gpu() as gpu, Transfers(gpu.queue) as transfers:
        # The zeroed counters ride with the boxes, in one upload.
        numbers = transfers.to_device(np.concatenate([np.zeros(batch, np.int32), boxes_xyxy.ravel()], dtype=np.int32))
        job = _Job(
            *(predicted.pointer, true.pointer, numbers.pointer + 4 * batch, mask and mask.pointer),
            *(partials.pointer, numbers.pointer, results.pointer),
            *(_TYPES[predicted.dtype], _TYPES[true.dtype], *true.shape[1:], count),
        )
        launch("masked_psnr", (_TILES + count, batch), job, gpu.queue)
        return transfers.to_host(results)
