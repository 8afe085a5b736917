"""Each step's shares. All ranks make the same calls with the same numbers, and so agree."""

import zlib
from dataclasses import dataclass

import torch

from .._plan import DeviceInfo, FixedWeights, Timing, Workload, expected_seconds, plan
from .._policy import Policy
from ._exchange import Status
from ._sizes import Sizes
from ._split import Limits, Split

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

    def order(self, epoch: int) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(self.samples, device="cpu")
        random = torch.Generator().manual_seed((self.seed * 1_000_003 + epoch) % 2**63)
        return torch.randperm(self.samples, generator=random, device="cpu")


@dataclass(frozen=True)
class TimedStep:
    split: Split
    statuses: list[Status]
    is_warm: bool  # Whether every rank had run its sizes of micro-batch before.


class Schedule:
    """Fixes the shares `lag` steps ahead, which is as far as any rank prefetches."""

    def __init__(
        self,
        epochs: Epochs,
        devices: list[DeviceInfo],
        policy: Policy,
        limits: Limits,
        min_share: int,
        lag: int,
    ) -> None:
        self.policy, self.devices, self.min_share = policy, devices, min_share
        self.splits: dict[int, Split] = {}  # By step, until it has been timed.
        self.previous: dict[int, list[int]] = {}  # The last shares, by the size of the batch.
        self.recent: list[TimedStep] = []  # The last few whole batches.
        self.warm_steps = 0
        self.check = 0
        self._epochs, self._limits, self._lag = epochs, limits, lag
        self._reports: dict[int, dict[int, Status]] = {}
        self._sizes = Sizes()
        self._begun = 0

    def split_of(self, items: int) -> Split:
        shares = plan(self.policy, self.devices, self._workload(items))
        is_fixed = isinstance(self.policy, FixedWeights)
        return self._limits.split(shares) if is_fixed else self._limits.even_out(shares)

    def begin(self, step: int, statuses: list[Status]) -> None:
        """Learns from the timings that every rank has now sent, and fixes the next shares."""
        for rank, status in enumerate(statuses):
            self._limits.fits[rank] = int(status.fits)
            if status.timed_step >= 0:
                self._note(int(status.timed_step), rank, status)
        self._begun += 1
        for later in range(step, step + 1 + (self._lag if self._begun > _WARM_UP_STEPS else 0)):
            if later not in self.splits:
                items = len(self._epochs.batch(later))
                split = self.splits[later] = self._next_split(items)
                self.previous[items] = split.shares
                self.check = zlib.crc32(repr(split.shares).encode(), self.check)

    def _next_split(self, items: int) -> Split:
        split = self.split_of(items)
        previous = self.previous.get(items, split.shares)
        if previous == split.shares:
            return split
        old, new = (
            expected_seconds(self.policy, self.devices, self._workload(items), shares)
            for shares in (previous, split.shares)
        )
        if old is None or new is None or self._sizes.is_worth_changing(split, old - new):
            return split
        return self._limits.even_out(previous)

    def _workload(self, items: int) -> Workload:
        return Workload(
            items,
            name="training step",
            min_share=self.min_share,
            min_gain=0.02 if self.warm_steps < _SETTLING_STEPS else 0.05,
            previous=self.previous.get(items, ()),
        )

    def _note(self, step: int, rank: int, status: Status) -> None:
        reports = self._reports.setdefault(step, {})
        reports[rank] = status
        ranks = range(len(self.devices))
        if len(reports) < len(ranks):
            return
        del self._reports[step]
        split = self.splits.pop(step)
        timed = TimedStep(split, [reports[r] for r in ranks], self._sizes.are_known(split))
        self._sizes.note(split, max(status.busy for status in timed.statuses))
        items = sum(split.shares)
        if timed.is_warm:
            self.warm_steps += 1
            if observe := getattr(self.policy, "observe", None):
                timings = [Timing(r, n, reports[r].busy) for r, n in enumerate(split.shares) if n]
                observe(self.devices, self._workload(items), timings)
        if items == len(self._epochs.batch(0)):
            warm = [earlier for earlier in self.recent[-8:] if earlier.is_warm]
            self.recent = [*warm, timed] if timed.is_warm or not warm else self.recent
