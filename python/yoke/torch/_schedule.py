"""Each step's shares. All ranks make the same calls with the same numbers, and so agree."""

import zlib
from dataclasses import dataclass

from .._plan import DeviceInfo, Timing, Workload, plan
from .._policy import Policy
from ._votes import Ballot

_WARM_UP_STEPS = 5  # These are planned one at a time, though that leaves no room to prefetch.
_SETTLING_STEPS = 10


@dataclass(frozen=True)
class Epochs:
    """What every rank must agree on about the order of the samples."""

    samples: int
    global_batch: int
    seed: int
    shuffle: bool
    drop_last: bool

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.samples, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def batch(self, step: int) -> range:
        """Returns the positions in its epoch's order of a step, counted over all epochs."""
        first = step % self.steps * self.global_batch
        return range(first, min(first + self.global_batch, self.samples))


@dataclass(frozen=True)
class TimedStep:
    shares: list[int]
    busy: list[float]
    all_reduce: float  # The wait of the rank that waited least.


class Schedule:
    """Fixes the shares `lag` steps ahead, which is as far as any rank prefetches."""

    def __init__(
        self, epochs: Epochs, devices: list[DeviceInfo], policy: Policy, min_share: int, lag: int
    ) -> None:
        self.policy = policy
        self.devices = devices
        self.shares: dict[int, list[int]] = {}  # By step, until it has been timed.
        self.recent: list[TimedStep] = []  # The last few whole batches.
        self.timed_steps = 0
        self.check = 0
        self._epochs, self._min_share, self._lag = epochs, min_share, lag
        self._previous: dict[int, list[int]] = {}  # By the size of the batch.
        self._reports: dict[int, dict[int, Ballot]] = {}
        self._begun = 0

    def shares_of(self, items: int) -> list[int]:
        return plan(self.policy, self.devices, self._workload(items))

    def begin(self, step: int, ballots: list[Ballot]) -> None:
        """Learns from the timings that every rank has now sent, and fixes the next shares."""
        for rank, ballot in enumerate(ballots):
            if ballot.timed_step >= 0:
                self._note(int(ballot.timed_step), rank, ballot)
        self._begun += 1
        for later in range(step, step + 1 + (self._lag if self._begun > _WARM_UP_STEPS else 0)):
            if later not in self.shares:
                items = len(self._epochs.batch(later))
                self.shares[later] = self._previous[items] = self.shares_of(items)
                self.check = zlib.crc32(repr(self.shares[later]).encode(), self.check)

    def _workload(self, items: int) -> Workload:
        return Workload(
            items,
            name="training step",
            min_share=self._min_share,
            min_gain=0.02 if self.timed_steps < _SETTLING_STEPS else 0.05,
            previous=self._previous.get(items, ()),
        )

    def _note(self, step: int, rank: int, ballot: Ballot) -> None:
        reports = self._reports.setdefault(step, {})
        reports[rank] = ballot
        if len(reports) < len(self.devices):
            return
        del self._reports[step]
        shares = self.shares.pop(step)
        busy = [reports[r].busy for r in range(len(shares))]
        if observe := getattr(self.policy, "observe", None):
            warm = self.timed_steps > 0
            timings = [Timing(r, n, busy[r], warm) for r, n in enumerate(shares) if n > 0]
            observe(self.devices, self._workload(sum(shares)), timings)
        self.timed_steps += 1
        if sum(shares) == len(self._epochs.batch(0)):
            all_reduce = min(b.waiting for b in reports.values())
            self.recent = [*self.recent[-8:], TimedStep(shares, busy, all_reduce)]
