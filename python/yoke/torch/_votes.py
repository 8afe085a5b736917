"""The small exchanges that keep the ranks in step. They use gloo, and so never touch a GPU."""

from collections import deque
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..errors import Error

T = TypeVar("T")


class Stage(IntEnum):
    BEGINS = 0
    HAS_TOKENS = 1
    ENDS = 2
    LEFT_STEP = 3
    LEFT_LOOP = 4


class Ballot(NamedTuple):
    """Every exchange has this one shape, so ranks that have parted still meet."""

    stage: float
    step: float
    check: float = 0  # Of the last shares that were planned.
    tokens: float = 0
    timed_step: float = -1
    busy: float = 0
    waiting: float = 0


class Votes:
    def __init__(self, group: dist.ProcessGroup) -> None:
        ranks = dist.get_process_group_ranks(group)
        is_part = len(ranks) < dist.get_world_size()
        self._group = dist.new_group(ranks, backend="gloo", use_local_synchronization=is_part)
        self.size = len(ranks)
        self.rank = dist.get_rank(self._group)
        self._pending: deque[tuple[Any, list[torch.Tensor]]] = deque()
        self._failure = ""

    def gather(self, mine: T) -> list[T]:
        everyone = [mine] * self.size
        dist.all_gather_object(everyone, mine, group=self._group)
        return everyone

    def post(self, ballot: Ballot) -> None:
        """Starts an exchange, and does not wait."""
        mine = torch.tensor(ballot, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        self._pending.append((dist.all_gather(rows, mine, group=self._group, async_op=True), rows))

    def collect(self) -> list[Ballot]:
        """Waits for what was posted, and returns the last of it. Raises once ranks have parted."""
        ballots = []
        while self._pending and not self._failure:
            work, rows = self._pending.popleft()
            work.wait()
            ballots = [Ballot(*row.tolist()) for row in rows]
            self._failure = _disagreement(ballots)
        if self._failure:
            raise Error(f"yoke: {self._failure} To go on, make a new Loader on every rank.")
        return ballots

    def vote(self, ballot: Ballot) -> list[Ballot]:
        self.collect()
        self.post(ballot)
        return self.collect()


def _disagreement(ballots: list[Ballot]) -> str:
    first = ballots[0]
    for rank, ballot in enumerate(ballots):
        if ballot.stage == Stage.LEFT_STEP:
            return (
                f"rank {rank} left step {ballot.step:.0f} before its last backward(), so the "
                "gradients of that step are incomplete."
            )
    for rank, ballot in enumerate(ballots):
        if ballot.stage == Stage.LEFT_LOOP and any(b.stage != ballot.stage for b in ballots):
            return f"rank {rank} left the loop before step {ballot.step:.0f}, and others went on."
    for rank, ballot in enumerate(ballots):
        if ballot.step != first.step:
            return (
                f"rank 0 is at step {first.step:.0f} and rank {rank} at step {ballot.step:.0f}. "
                "Every rank must load the same state."
            )
        if ballot.check != first.check:
            return f"the policies of ranks 0 and {rank} gave different shares."
    return ""
