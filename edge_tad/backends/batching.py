"""Lets the cameras that wait for a busy network go through it together."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class Batcher(Generic[Request, Answer]):
    """No one waits for a batch to fill: whoever gets the network next takes along all who came meanwhile."""

    def __init__(self, serve: Callable[[Sequence[Request]], Sequence[Answer]], most: int) -> None:
        self._serve, self._most = serve, most
        self._waiting: list[tuple[Request, Future[Answer]]] = []
        self._turn = threading.Lock()

    def __call__(self, request: Request) -> Answer:
        self._waiting.append((request, answer := Future[Answer]()))
        while not answer.done():
            with self._turn:
                if not answer.done():
                    self._serve_next()
        return answer.result()

    def _serve_next(self) -> None:
        batch = self._waiting[: self._most]
        del self._waiting[: len(batch)]
        try:
            answers = self._serve([request for request, _ in batch])
        except BaseException as error:  # each caller raises it, or the others would wait for ever
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), answer in zip(batch, answers, strict=True):
                future.set_result(answer)
