"""The small all-gathers that keep the ranks in step. They use gloo, and so never touch a GPU."""

from collections import deque
from enum import IntEnum, auto
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..errors import Error

T = TypeVar("T")

GROUP_DESCRIPTION = "yoke"


class Stage(IntEnum):
    BEGINS = auto()
    HAS_TOKENS = auto()
    FORWARD = auto()
    BACKWARD = auto()
    ENDS = auto()
    LEFT_LOOP = auto()
    CHANGED_WEIGHTS = auto()
    CHANGED_GRADIENTS = auto()
    BYPASSED_DDP = auto()
    LEFT_STEP = auto()


_MISTAKES = {
    Stage.CHANGED_WEIGHTS: "changed the weights inside the loop over the micro-batches of step {}, "
    "so the ranks would drift apart. Call optimizer.step() after that loop.",
    Stage.CHANGED_GRADIENTS: "cleared or changed the gradients inside the loop over the "
    "micro-batches of step {}. Call zero_grad() before that loop, and clip after it.",
    Stage.BYPASSED_DDP: "ran a backward pass in step {} that DistributedDataParallel did not "
    "all-reduce. Call the wrapper, as in ddp(x), before each backward(), and not the model in it.",
    Stage.LEFT_STEP: "left step {} before its last backward(), so the gradients of that step are "
    "incomplete.",
}


class Status(NamedTuple):
    """Every all-gather has this one shape, so ranks at different stages still meet."""

    stage: float
    step: float
    check: float = 0  # A checksum of the shares that were planned.
    tokens: float = 0
    seed: float = 0  # For the epoch's random augmentation.
    fits: float = 0  # The largest micro-batch that memory is known to allow.
    timed_step: float = -1  # The step that the other fields describe.
    busy: float = 0
    in_sync_norm: float = 0
    waiting: float = 0
    other_collectives: float = 0  # The waits in these are part of `busy`.


class Exchange:
    def __init__(self, group: dist.ProcessGroup) -> None:
        ranks = dist.get_process_group_ranks(group)
        is_part = len(ranks) < dist.get_world_size()
        self._group = dist.new_group(
            ranks, backend="gloo", use_local_synchronization=is_part, group_desc=GROUP_DESCRIPTION
        )
        self.size = len(ranks)
        self.rank = dist.get_rank(self._group)
        self._pending: deque[tuple[Any, list[torch.Tensor]]] = deque()
        self._failure = ""
        self.late_mistake: Status | None = None  # It goes in place of this rank's next status.

    def all_gather_object(self, mine: T) -> list[T]:
        everyone = [mine] * self.size
        dist.all_gather_object(everyone, mine, group=self._group)
        return everyone

    def all_gather(self, status: Status) -> list[Status]:
        self.wait()
        self.start(status)
        return self.wait()

    def start(self, status: Status) -> None:
        """Starts an all-gather, and does not wait for it."""
        if self._failure:
            return
        mine = torch.tensor(self.late_mistake or status, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        self._pending.append((dist.all_gather(rows, mine, group=self._group, async_op=True), rows))

    def wait(self) -> list[Status]:
        """Waits for what was started, and returns the last result. Raises once ranks disagree."""
        statuses = []
        while self._pending and not self._failure:
            work, rows = self._pending.popleft()
            work.wait()
            statuses = [Status(*row.tolist()) for row in rows]
            self._failure = _disagreement(statuses)
        if self._failure:
            raise Error(f"yoke: {self._failure} To go on, make a new Loader on every rank.")
        return statuses


def _disagreement(statuses: list[Status]) -> str:
    first = statuses[0]
    for stage, mistake in _MISTAKES.items():
        for rank, status in enumerate(statuses):
            if status.stage == stage:
                return f"rank {rank} {mistake.format(int(status.step))}"
    for rank, status in enumerate(statuses):
        if status.stage == Stage.LEFT_LOOP and any(s.stage != status.stage for s in statuses):
            return f"rank {rank} left the loop before step {status.step:.0f}, and others went on."
    for rank, status in enumerate(statuses):
        if status.step != first.step:
            return (
                f"rank 0 is at step {first.step:.0f} and rank {rank} at step {status.step:.0f}. "
                "Every rank must load the same state."
            )
        if status.stage != first.stage:
            return (
                f"ranks 0 and {rank} ran different passes in step {status.step:.0f}. With "
                "SyncBatchNorm, every micro-batch needs a forward and a backward pass."
            )
        if status.check != first.check:
            return f"the policies of ranks 0 and {rank} gave different shares."
    return ""
