"""Compiles the `.cu` files beside this one through NVRTC, and launches them."""

import ctypes
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from edge_tad.cuda.driver import INSTALL, Queue, the_gpu
from edge_tad.errors import ModelError

THREADS = 256
_HEADER = "edge_tad_kernels.h"


def compiled(name: str, architecture: int) -> bytes:
    """Machine code, which unlike PTX also loads on a driver that is older than NVRTC. It needs no GPU."""
    source, header = (Path(__file__).with_name(file).read_bytes() for file in (f"{name}.cu", _HEADER))
    try:
        nvrtc: Any = import_module("cuda.bindings.nvrtc")
        _, program = nvrtc.nvrtcCreateProgram(source, name.encode(), 1, [header], [_HEADER.encode()])
    except (ImportError, RuntimeError):
        raise ModelError(f"NVRTC, CUDA's run-time compiler, is not installed: {INSTALL}") from None
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise ModelError(f"NVRTC cannot compile {name}.cu for sm_{architecture}: {log[:-1].decode().strip()}")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def kernel(name: str) -> Any:
    with the_gpu() as gpu:
        module = gpu.call("cuModuleLoadData", compiled(name, gpu.architecture))
        return gpu.call("cuModuleGetFunction", module, name.encode())


def launch(name: str, grid: tuple[int, int], job: ctypes.Structure, queue: Queue) -> None:
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(job))
    the_gpu().call(
        "cuLaunchKernel", kernel(name), *grid, 1, THREADS, 1, 1, 0, queue.handle, ctypes.addressof(arguments), 0
    )
