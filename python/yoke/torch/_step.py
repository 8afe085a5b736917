"""One step of training on one rank."""

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import Error
from ._clock import Mark, StepClock
from ._ddp import broadcast_running_statistics, reduce_nothing
from ._exchange import Exchange, Stage, Status
from ._guard import Guard
from ._hooks import ModelHooks
from ._waits import Waits


class StepRun:
    """Runs one step's micro-batches, and ends the step on every rank however this one leaves it.

    A rank that leaves early still joins DDP's collectives. It cannot join SyncBatchNorm's, so with
    those the ranks meet in an all-gather before each pass, where they learn that one has left.
    """

    def __init__(
        self,
        hooks: ModelHooks,
        exchange: Exchange,
        clock: StepClock,
        check: int,
        on_end: Callable[[StepClock], None],
    ) -> None:
        self.batches: list[tuple[Any, float]] = []
        self.has_idle_rank = False
        self.ends_early = False  # Whether its last all-gather runs beside the backward pass.
        self.statistics_rank = 0  # The rank whose running statistics are kept.
        self.has_begun = self.has_gradients = False
        self._hooks, self._exchange, self._clock = hooks, exchange, clock
        self._check, self._on_end = check, on_end
        self._guard, self._waits = Guard(hooks), Waits(clock)
        self._expected_last = hooks.latest
        self._running: Callable[[], Generator[tuple[Any, float], None, None] | None] = lambda: None
        self._met: set[Stage] = set()  # In this micro-batch.
        self._is_last = self._has_called_ddp = self._has_ended = False

    def begin(self) -> Iterator[tuple[Any, float]]:
        if self.has_begun or self._has_ended:
            raise Error("yoke: a step can be iterated over only once, before the next begins.")
        self.has_begun = True
        running = self._run()
        self._running = weakref.ref(running)  # So that a `break` closes it at once.
        return running

    def close(self, if_incomplete: Stage = Stage.LEFT_STEP) -> None:
        if (running := self._running()) is not None:
            running.close()
        self._end(if_incomplete)

    def on_ddp_call(self) -> None:
        self._waits.pause()
        self._meet(Stage.FORWARD)
        self._on_ddp_forward()

    def on_module_call(self, is_in_ddp: bool) -> None:
        self._waits.resume()
        if is_in_ddp:  # A call of `ddp.forward` runs none of DDP's hooks.
            self._on_ddp_forward()

    def on_sync_norm_start(self, is_backward: bool) -> None:
        self._waits.pause()
        self._meet(Stage.BACKWARD if is_backward else Stage.FORWARD)

    def on_sync_norm_end(self) -> None:
        self._waits.resume(in_sync_norm=True)

    def on_gradient(self, parameter: torch.Tensor) -> None:
        if self._hooks.sync_norms and Stage.BACKWARD not in self._met:
            self.on_sync_norm_start(is_backward=True)
            self.on_sync_norm_end()
        self._guard.on_gradient(parameter)
        if not self._is_last or not self._guard.is_through_ddp:
            return
        if not self.has_gradients:
            self.has_gradients = True
            self._waits.stop_counting()
            if self.ends_early:
                self._exchange.start(Status(Stage.ENDS, self._clock.number, self._check))
        # An event for each parameter would be costly, so it expects the order of the last step.
        may_be_last = self._expected_last is None or self._expected_last is parameter
        if may_be_last or self._clock.last_gradient is not None:
            self._clock.mark_gradient()

    def _run(self) -> Generator[tuple[Any, float], None, None]:
        with ExitStack() as stack:
            stack.callback(self._end, Stage.LEFT_STEP)
            self._hooks.listen(self, stack)
            stack.enter_context(register_optimizer_step_pre_hook(self._on_optimizer_step))
            for number, weighted in enumerate(self.batches, 1):
                self._is_last = number == len(self.batches)
                self._met.clear()
                with (
                    nullcontext() if self._is_last else self._hooks.ddp.no_sync(),
                    self._guard.watching(number == 1, self._is_last, self.has_idle_rank),
                ):
                    yield weighted
                if self._guard.mistake:
                    break
            if not self.batches:
                self._waits.stop_counting()
                self._clock.mark_gradient()
                self._reduce_nothing()
                self.has_gradients = True
        self._exchange.wait()

    def _on_ddp_forward(self) -> None:
        self._has_called_ddp = True
        if torch.is_grad_enabled():
            self._guard.on_ddp_forward()

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._guard.on_optimizer_step(optimizer)
        if self._guard.mistake:  # It raises before the weights change.
            self.close()
            self._exchange.wait()

    def _meet(self, stage: Stage) -> None:
        if not self._hooks.sync_norms or stage in self._met:
            return
        self._met.add(stage)
        if stage == Stage.BACKWARD and not self._guard.is_through_ddp:
            stage = Stage.BYPASSED_DDP
        self._exchange.all_gather(Status(stage, self._clock.number, self._check))

    def _reduce_nothing(self) -> None:
        ddp, used = self._hooks.ddp, self._hooks.used
        if self._has_called_ddp:  # This step's buffers have been broadcast already.
            ddp.require_forward_param_sync = False
        reduce_nothing(ddp, [*used] if ddp.static_graph and used else [*self._hooks.parameters])

    def _end(self, if_incomplete: Stage) -> None:
        """It does not raise, since a `break` calls it. The next exchange does."""
        if self._has_ended:
            return
        self._has_ended = True
        mistake = self._guard.mistake
        if self._is_last and self._guard.has_stray_gradients:
            mistake = mistake or Stage.BYPASSED_DDP
        if self.has_gradients:
            self._clock.end = Mark(self._clock.device)
            self._on_end(self._clock)
        with suppress(RuntimeError):  # The others may have ended.
            if not self.has_gradients and not self._hooks.sync_norms:
                self._reduce_nothing()
            if self.statistics_rank != 0:
                broadcast_running_statistics(self._hooks.ddp, self.statistics_rank)
        stage = mistake or (Stage.ENDS if self.has_gradients else if_incomplete)
        status = Status(stage, self._clock.number, self._check)
        if not (self.ends_early and self.has_gradients):
            self._exchange.start(status)
        elif mistake:
            self._exchange.late_mistake = status


class Step:
    """Iterate over it once for `(batch, weight)`, and call `backward()` on each weighted loss.

    `shares` has every rank's number of samples. A rank that has none gets no micro-batch, and still
    ends the step with the right gradients.
    """

    def __init__(self, run: StepRun, shares: list[int]) -> None:
        self.shares = list(shares)
        self._run = run

    def __len__(self) -> int:
        """Returns the number of this rank's micro-batches."""
        return len(self._run.batches)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        return self._run.begin()
