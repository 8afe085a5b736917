"""Times a rank's own work in a step, without ever waiting for its GPU."""

import time
from typing import Any

import torch


class Mark:
    """A point in a device's work: an event in a GPU's current stream, or else the present."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event(
                torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call, unused-ignore]
            )

    def is_reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def seconds_after(self, earlier: "Mark") -> float:
        if self._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000


class StepClock:
    """The marks of one step. Time through `backward()` would include the wait for other ranks."""

    def __init__(self, number: int, device: torch.device) -> None:
        self.number = number
        self.start = Mark(device)
        self.pause: list[Mark] = []  # Around DDP's collectives before the first forward pass.
        self.last_gradient: Mark | None = None
        self.end = self.start

    def is_reached(self) -> bool:
        marks = [self.start, *self.pause, self.last_gradient or self.end, self.end]
        return all(mark.is_reached() for mark in marks)

    def seconds(self) -> tuple[float, float]:
        """Returns the time of its own work, and the time after that until the gradients came."""
        stop = self.last_gradient or self.end
        paused = self.pause[1].seconds_after(self.pause[0]) if len(self.pause) == 2 else 0
        return max(stop.seconds_after(self.start) - paused, 0), max(self.end.seconds_after(stop), 0)
