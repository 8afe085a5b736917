"""The shapes of a policy."""

from collections.abc import Sequence
from typing import Protocol

from ._plan import Cost, DeviceInfo, Workload


class _Weights(Protocol):
    def weights(self, devices: list[DeviceInfo], work: Workload, /) -> Sequence[float]: ...


class _Costs(Protocol):
    def costs(self, devices: list[DeviceInfo], work: Workload, /) -> Sequence[Cost]: ...


class _Split(Protocol):
    def split(self, devices: list[DeviceInfo], work: Workload, /) -> Sequence[int]: ...


Policy = _Weights | _Costs | _Split
"""An object with one of these methods. It learns if it also has observe(devices, work, timings)."""
