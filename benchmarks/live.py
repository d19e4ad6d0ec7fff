"""`watch` under load and over time, against real servers. It needs ffmpeg, mediamtx and mosquitto, and an idle machine.

python benchmarks/live.py latency CRASH_CLIP
python benchmarks/live.py cameras CLIP --kind fixed
python benchmarks/live.py soak CRASH_CLIP
"""

import json
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
import typer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import stage

app = typer.Typer()


class Rig(ExitStack):
    """An RTSP server with one looping clip for each camera, and a broker that keeps what a subscriber has missed."""

    def __init__(self, clip, count, kind, feeds=None):
        super().__init__()
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        like_a_camera = (
            "-vf",
            "fps=15,scale=1280:720,noise=alls=4:allf=t",
            "-preset",
            "veryfast",
            "-bf",
            0,
            "-g",
            30,
            "-b:v",
            "2M",
        )
        subprocess.run(
            ["ffmpeg", "-v", "error", "-i", clip, "-t", "30", *map(str, like_a_camera), folder / "a.mp4"], check=True
        )
        rtsp = self.keep(stage.mediamtx(folder))
        self.broker = self.keep(
            stage.mosquitto(folder, "persistence true\nautosave_interval 1\nautosave_on_changes true\n")
        )
        urls = [f"rtsp://127.0.0.1:{rtsp.port}/open{number}" for number in range(feeds or count)]
        self.publishers = [self.keep(stage.publisher(folder / "a.mp4", url)) for url in urls]
        cameras = {f"camera {n}": {"source": urls[n % len(urls)], "kind": kind} for n in range(count)}
        self.heard = self.keep(stage.Subscriber(self.broker.port, session="benchmark"))
        stage.site_file(
            folder, cameras, f'[mqtt]\nurl = "mqtt://127.0.0.1:{self.broker.port}"\n[evidence]\nquota_mb = 200\n'
        )

    def keep(self, thing):
        return self.enter_context(closing(thing))

    def watch(self):
        return self.keep(stage.Watch(self.folder, "site.toml"))


@app.command()
def latency(clip: Path, kind: str = "fixed", cameras: int = 4, seconds: int = 240) -> None:
    """From reading the deciding frame's packet, which is the event's alert_utc, to a subscriber having the message."""
    with Rig(clip, cameras, kind) as rig:
        watch = rig.watch()
        time.sleep(seconds)
        events = [(json.loads(body), at) for topic, body, at in rig.heard.messages if topic.endswith("/events")]
        alerts = [(event, at) for event, at in events if event["type"] == "accident" and event["end_s"] is None]
        delays_ms = [
            1e3 * (at - datetime.fromisoformat(e["alert_utc"].replace("Z", "+00:00")).timestamp()) for e, at in alerts
        ]
        print(f"{len(alerts)} alerts: median, 99th and worst {np.percentile(delays_ms, [50, 99, 100]).round(1)} ms")
        watch.process.terminate()
        began = time.monotonic()
        watch.wait()
        print(f"it ended {time.monotonic() - began:.2f} s after SIGTERM")


@app.command()
def cameras(clip: Path, kind: str = "fixed", count: int = 8, seconds: int = 60) -> None:
    """The publishers and the server share the same cores."""
    with Rig(clip, count, kind) as rig:
        watch = rig.watch()
        stage.until(lambda: set(watch.health()) == {"ok"})
        (process := psutil.Process(watch.process.pid)).cpu_percent()
        time.sleep(seconds)
        scored, dropped = (sum(watch.metric(f"edge_tad_frames_{what}_total")) for what in ("scored", "dropped"))
        print(
            f"{count} {kind} cameras: {dropped:.0f} of {scored + dropped:.0f} frames "
            f"dropped ({dropped / (scored + dropped):.2%}), "
            f"{process.cpu_percent():.0f} % of a core, {process.memory_info().rss / 1e6:.0f} MB; the worst camera's "
            f"99th percentile from arrival to score is {1e3 * max(watch.metric('edge_tad_delay_seconds')):.0f} ms"
        )


@app.command()
def soak(clip: Path, kind: str = "dashcam", minutes: float = 30, seed: int = 0) -> None:
    """It exits with 1 if an event was lost or out of order, or if memory or open files grew."""
    chance, samples, kills = random.Random(seed), [], 0
    with Rig(clip, 2, kind) as rig:
        watch, began, killed = rig.watch(), time.monotonic(), False
        while (share := (time.monotonic() - began) / 60 / minutes) < 1:
            time.sleep(chance.uniform(10, 30))
            process = psutil.Process(watch.process.pid)
            samples.append((share, process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))
            if (victim := chance.choice([*rig.publishers, rig.broker])) is rig.broker:
                # Told to go, so that it saves what it has acknowledged. What a broker itself loses is not ours to show.
                victim.process.terminate(), victim.process.wait()
            victim.close()
            kills += 1
            time.sleep(chance.uniform(1, 12))
            if share > 0.2 and not killed and victim is rig.broker:  # while events are owed
                watch.close()
                watch, killed = rig.watch(), True
            victim.start()
        stage.until(lambda: not any(watch.metric("edge_tad_messages_owed")), 60)
        watch.stop()
        time.sleep(3)
        with closing(sqlite3.connect(watch.out / "events.sqlite")) as db:
            stored = [body for (body,) in db.execute("SELECT body FROM messages ORDER BY seq")]
        heard = rig.heard.on("/events")
    whole = list(dict.fromkeys(heard)) == stored
    print(
        f"{kills} kills of cameras and the broker, SIGKILL: {killed}; {len(stored)} messages stored, {len(heard)} heard"
    )
    print(f"all arrived, in order: {whole}")
    table = np.array(samples)
    early, late = (np.median(table[(table[:, 0] > low) & (table[:, 0] < low + 0.2), 1:], axis=0) for low in (0.45, 0.8))
    print(f"MB, open files and threads: {early.round()} midway, {late.round()} at the end")
    if not (whole and killed and np.all(late <= early * [1.05, 1, 1] + [0, 2, 2])):
        raise SystemExit(1)


if __name__ == "__main__":
    app()
