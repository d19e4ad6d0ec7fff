"""Loads the graphs that a scorer asks for, and notes how each really runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edge_tad.backends.choice import cpu_backend
from edge_tad.backends.contract import Backend, Runner
from edge_tad.bundle.reading import Bundle
from edge_tad.road_users.boxes import Finder
from edge_tad.road_users.small import SmallFinder
from edge_tad.road_users.yolo import Yolo


@dataclass(frozen=True)
class Network:
    name: str
    backend: str
    precision: str


class Loader:
    def __init__(self, bundle: Bundle, backend: Backend, yolo: Path | None = None, threads: int = 0) -> None:
        self.bundle, self.backend, self.yolo, self._threads = bundle, backend, yolo, threads
        self.networks: list[Network] = []

    def graph(self, name: str, threads: int = 0) -> Runner:
        return self._noted(name, self.backend, self.bundle.load(name, self.backend, threads or self._threads))

    def head(self) -> Runner:
        """It has a few dozen weights, and a CPU is done with it before a GPU could begin."""
        backend = cpu_backend() if self.backend.on_gpu else self.backend
        return self._noted("head", backend, self.bundle.load("head", backend, threads=1, batch=None))

    def finders(self, traffic_lights: bool = False) -> Callable[[], Finder]:
        """The user's YOLO graph if there is one, or else the bundle's own detector."""
        if self.yolo:
            shared = Yolo.load(self.yolo, self.backend, traffic_lights, self._threads)
            self._noted("yolo", self.backend, shared.runner)
        elif "yolo" in self.bundle.manifest.graphs:
            shared = Yolo(self.graph("yolo"), traffic_lights)
        else:  # the network is too small to gain much from a second thread, and the decoder needs the core
            return partial(SmallFinder, self.graph("road_users", threads=1))
        return lambda: shared

    def _noted(self, name: str, backend: Backend, runner: Runner) -> Runner:
        self.networks.append(Network(name, backend.name, runner.precision))
        return runner
