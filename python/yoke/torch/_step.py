"""One step of training on one rank."""

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..errors import Error
from ._clock import Mark, StepClock
from ._votes import Ballot, Stage, Votes


class GradientWatch:
    """Hooks on the parameters, which tell a step when its gradients come."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.parameters = [p for p in ddp.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.listener: Callable[[bool], None] | None = None
        self._latest: torch.Tensor | None = None
        self._last: torch.Tensor | None = None

    def attach(self, stack: ExitStack) -> None:
        for parameter in self.parameters:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(self._on_gradient))  # type: ignore[no-untyped-call, unused-ignore]

    def end_step(self) -> None:
        self.listener, self._last = None, self._latest

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        # An event for each parameter would be costly, so it expects the order of the last step.
        if self.listener is not None:
            is_past_last = self._last is None or self._last is parameter
            self._latest = parameter
            self.listener(is_past_last)


class StepRun:
    """Runs one step's micro-batches, and ends the step on every rank however this one leaves it."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        votes: Votes,
        watch: GradientWatch,
        clock: StepClock,
        on_end: Callable[[StepClock], None],
    ) -> None:
        self.batches: list[tuple[Any, float]] = []
        self.has_begun = self.has_gradients = False
        self._ddp, self._votes, self._watch = ddp, votes, watch
        self._clock, self._on_end = clock, on_end
        self._running: Callable[[], Generator[tuple[Any, float], None, None] | None] = lambda: None
        self._has_ended = False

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

    def _run(self) -> Generator[tuple[Any, float], None, None]:
        with ExitStack() as stack:
            stack.callback(self._end, Stage.LEFT_STEP)
            for index, module in enumerate((self._ddp, self._ddp.module)):
                stack.enter_context(module.register_forward_pre_hook(self._pause_hook(index)))
            for number, weighted in enumerate(self.batches, 1):
                is_last = number == len(self.batches)
                self._watch.listener = self._on_gradient if is_last else None
                with nullcontext() if is_last else self._ddp.no_sync():
                    yield weighted
            if not self.batches:
                self._watch.listener = self._on_gradient
                self._reduce_nothing()
        self._votes.collect()

    def _pause_hook(self, index: int) -> Callable[[torch.nn.Module, object], None]:
        def hook(_module: torch.nn.Module, _inputs: object) -> None:
            if len(self._clock.pause) == index:
                self._clock.pause.append(Mark(self._watch.device))

        return hook

    def _on_gradient(self, may_be_last: bool) -> None:
        if not self.has_gradients:  # The exchange runs beside the rest of the backward pass.
            self.has_gradients = True
            self._votes.post(Ballot(Stage.ENDS, self._clock.number))
        if may_be_last or self._clock.last_gradient is not None:
            self._clock.last_gradient = Mark(self._watch.device)

    def _reduce_nothing(self) -> None:
        """Makes a pass whose gradients are zero, so that DDP joins the others' collectives."""
        module = self._ddp.module
        if self._clock.pause:  # This step's buffers have been broadcast already.
            self._ddp.require_forward_param_sync = False
        own_forward = vars(module).get("forward")
        parameters = self._watch.parameters
        vars(module)["forward"] = lambda *_: sum(p.flatten()[:0].sum() for p in parameters)
        try:
            with torch.enable_grad():
                self._ddp(None).backward()  # With device_ids, DDP needs an input to move.
        finally:
            del vars(module)["forward"]
            if own_forward is not None:
                vars(module)["forward"] = own_forward

    def _end(self, if_incomplete: Stage) -> None:
        """It does not raise, since a `break` calls it. The next exchange does."""
        if self._has_ended:
            return
        self._has_ended = True
        self._watch.end_step()
        if self.has_gradients:
            self._clock.end = Mark(self._watch.device)
            self._on_end(self._clock)
            return
        with suppress(RuntimeError):  # The others may have ended.
            self._reduce_nothing()
        self._votes.post(Ballot(if_incomplete, self._clock.number))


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
