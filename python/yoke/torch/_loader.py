"""The loader, which ties the schedule, the data and the steps together."""

import dataclasses
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, IterableDataset

from .._plan import DeviceInfo, FixedWeights, ThroughputWeighted
from .._policy import Policy
from ..errors import InvalidArgument
from ._clock import Mark, StepClock
from ._data import Feed, subset_checksum
from ._exchange import Exchange, Stage, Status
from ._hooks import ModelHooks
from ._memory import MemoryGauge
from ._report import Report, explain
from ._schedule import Epochs, Schedule
from ._split import Limits, Split
from ._step import Step, StepRun

_STATE_VERSION = 1
_OWN_OPTIONS = {"batch_size", "sampler", "batch_sampler", "in_order"}
_SUBSET = "the indices of a Subset (give random_split a seeded generator), by their checksum"


class Loader:
    """Gives each rank of a DistributedDataParallel model a share of each batch, by its speed.

    Every rank makes one with the same arguments, but for `limit` and the DataLoader's options. If
    they differ, or one is bad, every rank raises InvalidArgument.

    Args:
        global_batch: The samples in a step, over all ranks.
        limit: The most samples that this rank takes at a time. More run as micro-batches. By
            default it is the equal share, until a GPU has shown that it has room for more. Fixed
            `shares` have no default limit.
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
        self._tokens = tokens
        self._exchange = Exchange(ddp.process_group)
        self._hooks = ModelHooks(ddp)
        self._memory = MemoryGauge(self._hooks.device)
        self._min_share = (2 if shares is None else 0) if min_share is None else min_share
        self._position = 0  # The steps that have ended, over all epochs.
        self._seeds: dict[int, int] = {}  # For random augmentation, of the current epoch only.
        self._running: Callable[[], Generator[Step, None, None] | None] = lambda: None
        try:
            if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
                raise ValueError("the data set must have a length, and be read by index.")
            self._epochs = Epochs(len(dataset), global_batch, seed, shuffle, drop_last)
            _check(self._epochs, limit, self._min_share, options)
            if shares is not None and policy is not None:
                raise ValueError("give shares or a policy, and not both.")
            chosen = policy or (ThroughputWeighted() if shares is None else FixedWeights(shares))
            self._feed = Feed(dataset, self._epochs, options)
            settings = dataclasses.asdict(self._epochs) | {
                "shares": getattr(chosen, "values", None) if shares is not None else None,
                "policy": type(chosen).__name__,
                "min_share": self._min_share,
                "the use of tokens": tokens is not None,
                _SUBSET: subset_checksum(dataset),
            }
            mine: Any = settings, limit, self._feed.prefetched_steps, _name(self._hooks.device)
        except (TypeError, ValueError) as problem:
            mine = str(problem)
        everyone = _agreed(self._exchange.all_gather_object(mine))
        self._lag = max(rank[2] for rank in everyone)
        self._devices = [DeviceInfo(r[3], uuid=f"{r[3]}@{i}") for i, r in enumerate(everyone)]
        self._has_local_norm = any(
            isinstance(m, _BatchNorm) and m not in self._hooks.sync_norms for m in ddp.modules()
        )
        equal_share = -(-len(self._epochs.batch(0)) // len(everyone))
        self._limits = Limits(
            [rank[1] for rank in everyone],
            default=global_batch if isinstance(chosen, FixedWeights) else equal_share,
            smallest=2 if self._has_local_norm and not self._hooks.sync_norms else 1,
            all_alike=bool(self._hooks.sync_norms),
        )
        self._restart(chosen)
        for step in (0, self._epochs.steps - 1):
            self._check_passes(self._schedule.split_of(len(self._epochs.batch(step))))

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
        return explain(self._schedule)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position and the learned speeds, which are the same on every rank."""
        policy = self._schedule.policy
        return dataclasses.asdict(self._epochs) | {
            "version": _STATE_VERSION,
            "step": self._position,
            "speeds": policy.dumps() if isinstance(policy, ThroughputWeighted) else None,
            "shares": list(self._schedule.previous.get(len(self._epochs.batch(0)), [])),
            "epoch_seed": self._seeds.get(self.epoch),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, on any number of ranks. Every rank must load the same one."""
        version, step = state.get("version"), state.get("step")
        if isinstance(version, int) and version > _STATE_VERSION:
            raise InvalidArgument(f"yoke: this state has version {version}, from a newer yoke.")
        seed, shares = state.get("epoch_seed"), state.get("shares", [])
        if (
            version != _STATE_VERSION
            or not isinstance(shares, list)
            or not all(isinstance(n, int) and n >= 0 for n in (step, seed or 0, *shares))
        ):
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
        self._position = state["step"]
        self._seeds = {} if seed is None else {self.epoch: seed}
        self._restart(policy)
        if len(shares) == len(self._devices):
            self._schedule.previous[sum(shares)] = list(shares)

    def _restart(self, policy: Policy) -> None:
        self._schedule = Schedule(
            self._epochs, self._devices, policy, self._limits, self._min_share, self._lag
        )
        self._clocks: deque[StepClock] = deque()
        self._feed.reset()

    def _stop(self) -> None:
        if (running := self._running()) is not None:
            running.close()

    def _check_passes(self, split: Split) -> None:
        if self._hooks.sync_norms and min(split.passes) != max(split.passes):
            raise InvalidArgument(
                f"yoke: SyncBatchNorm needs as many micro-batches on every rank, but the shares "
                f"{split.shares} make {split.passes}. Raise limit, set drop_last, or use another "
                "norm."
            )

    def _steps(self) -> Generator[Step, None, None]:
        first, end = self._position, (self.epoch + 1) * len(self)
        with ExitStack() as stack:
            stack.callback(self._feed.reset)
            self._hooks.attach(stack)
            while self._position < end:
                number = self._position
                run = self._begin(number)
                # Ending early saves time, but a mistake after that is known only a step later.
                run.ends_early = first < number < end - 1 and not run.has_idle_rank
                try:
                    yield Step(run, self._schedule.splits[number].shares)
                except GeneratorExit:
                    self._leave(run, end)
                    raise
                run.close()
                self._exchange.wait()

    def _leave(self, run: StepRun, end: int) -> None:
        """Ranks may all break out of the loop, after a step or before one. One alone may not."""
        run.close(Stage.LEFT_STEP if run.has_begun else Stage.LEFT_LOOP)
        if run.has_gradients and self._position < end:
            self._exchange.start(Status(Stage.LEFT_LOOP, self._position))

    def _plan(self, number: int) -> Split:
        """Shares this rank's news with the others, and returns the step's split."""
        seed = self._seeds[self.epoch] if self.epoch in self._seeds else self._feed.draw_seed()
        status = Status(
            Stage.BEGINS, number, self._schedule.check, seed=seed, fits=self._memory.fits
        )
        if self._clocks and self._clocks[0].is_reached():
            timed = self._clocks.popleft()
            status = status._replace(
                timed_step=timed.number,
                other_collectives=timed.other_collectives,
                **timed.seconds()._asdict(),
            )
        statuses = self._exchange.all_gather(status)
        self._seeds = {self.epoch: int(statuses[0].seed)}
        self._schedule.begin(number, statuses)
        self._check_passes(self._schedule.splits[number])
        return self._schedule.splits[number]

    def _begin(self, number: int) -> StepRun:
        split, rank = self._plan(number), self._exchange.rank
        clock = StepClock(number, self._hooks.device)
        run = StepRun(self._hooks, self._exchange, clock, self._schedule.check, self._on_end)
        run.statistics_rank = self._statistics_rank(split)
        try:
            batches = self._feed.fetch(number, self._schedule.splits, rank, self._seeds[self.epoch])
            terms: Sequence[float] = split.sizes(rank)
            if self._tokens is not None:
                terms = [float(self._tokens(batch)) for batch in batches]
        except Exception:
            if self._tokens is None:
                run.close()
            else:  # The others have not begun: they wait for this rank's tokens.
                self._exchange.start(Status(Stage.LEFT_STEP, number))
            raise
        totals: Sequence[float] = split.shares
        if self._tokens is not None:
            mine = Status(Stage.HAS_TOKENS, number, tokens=sum(terms))
            totals = [status.tokens for status in self._exchange.all_gather(mine)]
        if self._tokens is not None or self._feed.prefetched_steps > 0:
            clock.start = Mark(self._hooks.device)  # That wait was not for this rank's own work.
        run.has_idle_rank = 0 in totals and not self._hooks.sync_norms
        run.batches = [
            (batch, n * self._exchange.size / (sum(totals) or 1))  # DDP divides by the ranks.
            for batch, n in zip(batches, terms, strict=True)
            if n > 0 or self._hooks.sync_norms  # A mean over no tokens is not a number.
        ]
        return run

    def _statistics_rank(self, split: Split) -> int:
        """DDP keeps rank 0's running statistics, which are noisy if its micro-batches are small."""
        keeps_those_of_rank_0 = self._has_local_norm and self._hooks.ddp.broadcast_buffers
        if self._hooks.sync_norms or not keeps_those_of_rank_0:
            return 0
        best = max(range(len(split.shares)), key=split.largest)
        return best if split.largest(best) >= 2 * split.largest(0) else 0

    def _on_end(self, clock: StepClock) -> None:
        if self._tokens is None:  # The memory that texts took says little about the next ones.
            split = self._schedule.splits[clock.number]
            self._memory.on_step_end(split.largest(self._exchange.rank))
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
