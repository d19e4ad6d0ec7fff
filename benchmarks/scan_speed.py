"""Scan speed beside decoding alone, memory, start-up, and the time of one frame through the SDK.

Each clip is looped and enlarged to 1080p H.264 with ffmpeg. Run it on an idle machine.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import av
import numpy as np
import typer

from edge_tad import Detector

DECODE = """import av, sys
with av.open(sys.argv[1]) as file:
    file.streams.video[0].thread_type = "AUTO"
    for frame in file.decode(video=0): pass
"""
COMMAND = Path(sys.executable).with_name("edge-tad")


def timed(*command: object, runs: int = 3) -> tuple[float, float]:
    """The best wall time in seconds, and the most memory in MB, of a whole process."""
    results = []
    for _ in range(runs):
        began = perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{command} failed")
        results.append((perf_counter() - began, usage.ru_maxrss / 1024))
    return min(seconds for seconds, _ in results), max(memory for _, memory in results)


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)], check=True)


def sdk_ms(camera: str, video: Path) -> tuple[float, float]:
    stream, times_ms = Detector.load(camera).stream(), []
    with av.open(str(video)) as file:
        for index, frame in enumerate(file.decode(video=0)):
            image, began = frame.to_ndarray(format="bgr24"), perf_counter()
            if stream.update(image, index * 10**9 // 30).strength is not None:
                times_ms.append((perf_counter() - began) * 1e3)
    return float(np.median(times_ms)), float(np.percentile(times_ms, 99))


def main(fixed: Path, dashcam: Path, minutes: int = 2) -> None:
    print(f"import edge_tad: {timed(sys.executable, '-c', 'from edge_tad import Detector', runs=5)[0]:.2f} s")
    print(f"edge-tad --help: {timed(COMMAND, '--help', runs=5)[0]:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        for camera, clip in (("fixed", fixed), ("dashcam", dashcam)):
            short, long = Path(folder, "short.mp4"), Path(folder, "long.mp4")
            # The noise and the bit rate are those of a real 1080p camera, which an enlarged clip lacks.
            look = "fps=30,scale=1920:1080,noise=alls=5:allf=t"
            ffmpeg("-stream_loop", -1, "-i", clip, "-t", 15, "-vf", look, "-preset", "veryfast", "-b:v", "6M", short)
            ffmpeg("-stream_loop", minutes * 4 - 1, "-i", short, "-c", "copy", long)
            for video, length_s, runs in ((short, 15, 3), (long, minutes * 60, 1)):
                decode_s = timed(sys.executable, "-c", DECODE, video, runs=runs)[0]
                scan_s, memory = timed(COMMAND, "scan", video, runs=runs)
                print(
                    f"{camera}, {length_s} s of 1080p: decoding {decode_s:.1f} s, scan {scan_s:.1f} s, "
                    f"{decode_s / scan_s:.0%} of its speed, {memory:.0f} MB"
                )
            print(
                "{}, one 1080p BGR frame: median {:.1f} ms, 99th percentile {:.1f} ms".format(
                    camera, *sdk_ms(camera, short)
                )
            )


if __name__ == "__main__":
    typer.run(main)
