"""The loader, which ties the schedule, the data and the steps together."""

import dataclasses
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, IterableDataset

from .._plan import DeviceInfo, FixedWeights, ThroughputWeighted
from .._policy import Policy
from ..errors import InvalidArgument
from ._clock import Mark, StepClock
from ._data import Feed, micro_batches
from ._report import Report, explain
from ._schedule import Epochs, Schedule
from ._step import GradientWatch, Step, StepRun
from ._votes import Ballot, Stage, Votes

_STATE_VERSION = 1
_OWN_OPTIONS = {"batch_size", "sampler", "batch_sampler", "in_order"}


class Loader:
    """Gives each rank of a DistributedDataParallel model a share of each batch, by its speed.

    Every rank makes one with the same arguments, but for `limit` and the DataLoader's options. If
    they differ, or one is bad, every rank raises InvalidArgument.

    Args:
        global_batch: The samples in a step, over all ranks.
        limit: The most samples that this rank takes at a time. More run as micro-batches.
        shares: Fixed proportions, one for each rank, in place of measured speeds.
        policy: Any of yoke's policies or your own, in place of ThroughputWeighted.
        min_share: The fewest samples that a rank gets. It is 2, or 0 if `shares` are given.
        tokens: Returns the number of terms in a micro-batch's mean loss, if not its samples.
        options: For the DataLoader, such as `num_workers`, `pin_memory` and `collate_fn`.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        dataset: Dataset[Any],
        global_batch: int,
        limit: int | None = None,
        *,
        shares: Sequence[float] | None = None,
        policy: Policy | None = None,
        min_share: int | None = None,
        tokens: Callable[[Any], float] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        **options: Any,  # noqa: ANN401
    ) -> None:
        ddp = getattr(ddp, "_orig_mod", ddp)  # As torch.compile wraps it.
        if not isinstance(ddp, DistributedDataParallel):
            raise InvalidArgument("yoke: a Loader needs a model in DistributedDataParallel.")
        self._ddp, self._tokens = ddp, tokens
        self._votes = Votes(ddp.process_group)
        self._watch = GradientWatch(ddp)
        self._min_share = (2 if shares is None else 0) if min_share is None else min_share
        self._position = 0  # The steps that have ended, over all epochs.
        self._running: Callable[[], Generator[Step, None, None] | None] = lambda: None
        try:
            if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
                raise ValueError("the data set must have a length, and be read by index.")
            self._epochs = Epochs(len(dataset), global_batch, seed, shuffle, drop_last)
            _check(self._epochs, limit, self._min_share, options)
            if shares is not None and policy is not None:
                raise ValueError("give shares or a policy, and not both.")
            chosen = policy or (ThroughputWeighted() if shares is None else FixedWeights(shares))
            self._feed = Feed(dataset, self._epochs, limit, options)
            settings = dataclasses.asdict(self._epochs) | {
                "shares": getattr(chosen, "values", None) if shares is not None else None,
                "policy": type(chosen).__name__,
                "min_share": self._min_share,
                "the use of tokens": tokens is not None,
            }
            mine: Any = settings, limit, self._feed.prefetched_steps, _name(self._watch.device)
        except (TypeError, ValueError) as problem:
            mine = str(problem)
        everyone = _agreed(self._votes.gather(mine))
        self._limits: list[int | None] = [rank[1] for rank in everyone]
        self._lag = max(rank[2] for rank in everyone)
        self._devices = [DeviceInfo(r[3], uuid=f"{r[3]}@{i}") for i, r in enumerate(everyone)]
        self._has_sync_norm = any(isinstance(m, torch.nn.SyncBatchNorm) for m in ddp.modules())
        self._restart(chosen)
        for step in (0, self._epochs.steps - 1):
            self._check_passes(self._schedule.shares_of(len(self._epochs.batch(step))))

    def __len__(self) -> int:
        """Returns the number of steps in an epoch."""
        return self._epochs.steps

    @property
    def epoch(self) -> int:
        """The epoch that the next step is in, from 0."""
        return self._position // len(self)

    def __iter__(self) -> Iterator[Step]:
        """Yields the steps that are left in this epoch. Each epoch has an order of its own."""
        self._stop()
        steps = self._steps()
        self._running = weakref.ref(steps)
        return steps

    def report(self) -> Report:
        """Returns what each rank did and why. Any rank may call it alone."""
        return explain(self._schedule, self._limits, self._min_share)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position and the learned speeds, which are the same on every rank."""
        policy = self._schedule.policy
        return dataclasses.asdict(self._epochs) | {
            "version": _STATE_VERSION,
            "step": self._position,
            "speeds": policy.dumps() if isinstance(policy, ThroughputWeighted) else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, on any number of ranks. Every rank must load the same one."""
        version, step = state.get("version"), state.get("step")
        if isinstance(version, int) and version > _STATE_VERSION:
            raise InvalidArgument(f"yoke: this state has version {version}, from a newer yoke.")
        if version != _STATE_VERSION or not isinstance(step, int) or step < 0:
            raise InvalidArgument("yoke: this is no state of a Loader, or it is damaged.")
        for name, own in dataclasses.asdict(self._epochs).items():
            if state.get(name) != own:
                raise InvalidArgument(
                    f"yoke: the state has {name}={state.get(name)}, and this Loader has {own}."
                )
        policy = self._schedule.policy
        if state.get("speeds") and isinstance(policy, ThroughputWeighted):
            policy = ThroughputWeighted.loads(state["speeds"])
        self._stop()
        self._position = step
        self._restart(policy)

    def _restart(self, policy: Policy) -> None:
        self._schedule = Schedule(self._epochs, self._devices, policy, self._min_share, self._lag)
        self._clocks: deque[StepClock] = deque()
        self._feed.reset()

    def _stop(self) -> None:
        if (running := self._running()) is not None:
            running.close()

    def _check_passes(self, shares: list[int]) -> None:
        if not self._has_sync_norm:
            return
        passes = [len(micro_batches(*pair)) for pair in zip(shares, self._limits, strict=True)]
        if min(passes) != max(passes):
            raise InvalidArgument(
                f"yoke: SyncBatchNorm needs as many micro-batches on every rank, but the shares "
                f"{shares} make {passes}. Raise limit, set drop_last, or use another norm."
            )

    def _steps(self) -> Generator[Step, None, None]:
        end = (self.epoch + 1) * len(self)
        with ExitStack() as stack:
            self._watch.attach(stack)
            while self._position < end:
                number = self._position
                run = self._begin(number)
                try:
                    yield Step(run, self._schedule.shares[number])
                except GeneratorExit:
                    self._leave(run, end)
                    raise
                run.close()
                self._votes.collect()

    def _leave(self, run: StepRun, end: int) -> None:
        """Ranks may all break out of the loop, after a step or before one. One alone may not."""
        run.close(Stage.LEFT_STEP if run.has_begun else Stage.LEFT_LOOP)
        if run.has_gradients and self._position < end:
            self._votes.post(Ballot(Stage.LEFT_LOOP, self._position))
        self._feed.reset()

    def _begin(self, number: int) -> StepRun:
        ballot = Ballot(Stage.BEGINS, number, self._schedule.check)
        if self._clocks and self._clocks[0].is_reached():
            timed = self._clocks.popleft()
            busy, waiting = timed.seconds()
            ballot = ballot._replace(timed_step=timed.number, busy=busy, waiting=waiting)
        self._schedule.begin(number, self._votes.vote(ballot))
        shares = self._schedule.shares[number]
        self._check_passes(shares)

        clock = StepClock(number, self._watch.device)
        run = StepRun(self._ddp, self._votes, self._watch, clock, self._on_end)
        rank = self._votes.rank
        try:
            batches = self._feed.fetch(number, self._schedule.shares, rank)
            terms: Sequence[float] = micro_batches(shares[rank], self._limits[rank])
            if self._tokens is not None:
                terms = [float(self._tokens(batch)) for batch in batches]
        except Exception:
            self._feed.reset()
            if self._tokens is None:
                run.close()
            else:  # The others have not begun: they wait for this rank's tokens.
                self._votes.post(Ballot(Stage.LEFT_STEP, number))
            raise
        total: float = sum(shares)
        if self._tokens is not None:
            ballots = self._votes.vote(Ballot(Stage.HAS_TOKENS, number, tokens=sum(terms)))
            total = sum(b.tokens for b in ballots) or 1
        if self._tokens is not None or self._feed.prefetched_steps > 0:
            clock.start = Mark(self._watch.device)  # That wait was not for this rank's own work.
        run.batches = [
            (batch, n * self._votes.size / total)  # DDP divides by the ranks.
            for batch, n in zip(batches, terms, strict=True)
            if n > 0 or self._has_sync_norm  # A mean over no tokens is not a number.
        ]
        return run

    def _on_end(self, clock: StepClock) -> None:
        self._clocks.append(clock)
        self._position += 1


def _name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def _check(epochs: Epochs, limit: int | None, min_share: int, options: dict[str, Any]) -> None:
    given = {"global_batch": epochs.global_batch, "limit": 1 if limit is None else limit}
    for name, value in (given | {"min_share": min_share, "seed": epochs.seed}).items():
        if not isinstance(value, int) or value < (name in given):
            raise ValueError(f"{name} is {value!r}, but must be an int from {int(name in given)}.")
    if epochs.steps == 0:
        raise ValueError(f"{epochs.samples} samples make no batch of {epochs.global_batch}.")
    for name in sorted(_OWN_OPTIONS & options.keys()):
        raise ValueError(f"a Loader chooses the samples itself, and so takes no {name}.")


def _agreed(everyone: list[Any]) -> list[Any]:
    for rank, theirs in enumerate(everyone):
        if isinstance(theirs, str):
            raise InvalidArgument(f"yoke: on rank {rank}: {theirs}")
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0][0].items():
            if theirs[0][name] != value:
                raise InvalidArgument(
                    f"yoke: the ranks disagree on {name}: rank 0 has {value}, and rank {rank} has "
                    f"{theirs[0][name]}."
                )
    return everyone
