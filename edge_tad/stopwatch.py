"""Times the stages of one update, for `bench`."""

from time import perf_counter


class Stopwatch:
    def __init__(self) -> None:
        self.stages_ms: dict[str, float] = {}
        self._mark = perf_counter()

    def start(self) -> None:
        self.stages_ms, self._mark = {}, perf_counter()

    def lap(self, stage: str) -> None:
        """Charges the time since the last lap to `stage`."""
        mark, self._mark = self._mark, perf_counter()
        self.stages_ms[stage] = self.stages_ms.get(stage, 0) + (self._mark - mark) * 1e3
