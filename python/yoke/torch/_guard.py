"""Notices the mistakes in a step's inner loop that would give wrong weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from ._exchange import Stage
from ._hooks import ModelHooks


class Guard:
    """It refuses only what does harm: ranks differ in their numbers of passes, and may make none.

    To stay cheap it watches one parameter, the one whose gradient came last.
    """

    def __init__(self, hooks: ModelHooks) -> None:
        self.mistake: Stage | None = None
        self.is_through_ddp = False  # Whether DDP expects the gradients that come now.
        self.has_stray_gradients = False
        self._hooks = hooks
        self._since_ddp_call: set[torch.Tensor] = set()
        self._may_update, self._is_last = True, False
        self._versions: tuple[int, int | None] | None = None

    @contextmanager
    def watching(self, is_first: bool, is_last: bool, has_idle_rank: bool) -> Iterator[None]:
        """Watches one micro-batch."""
        self.is_through_ddp, self._versions = False, None
        self._may_update, self._is_last = is_last and not has_idle_rank, is_last
        with ExitStack() as stack:
            if not is_first or has_idle_rank:
                self._expect_same_gradient(stack)
            yield
        self._may_update, may_have_updated = True, self._may_update
        watched = self._hooks.latest
        if may_have_updated or watched is None or self._versions is None:
            return
        weights, gradient = self._versions
        if watched._version != weights:
            self.mistake = Stage.CHANGED_WEIGHTS
        elif _gradient_version(watched) != gradient:
            self.mistake = Stage.CHANGED_GRADIENTS

    def on_ddp_forward(self) -> None:
        self.is_through_ddp = True
        self._since_ddp_call.clear()

    def on_gradient(self, parameter: torch.Tensor) -> None:
        ddp = self._hooks.ddp
        is_repeat = parameter in self._since_ddp_call
        if is_repeat and ddp.require_backward_grad_sync and not ddp.static_graph:
            self.is_through_ddp = False  # DDP all-reduces one backward pass for each call.
        self._since_ddp_call.add(parameter)
        self.has_stray_gradients = not self.is_through_ddp
        if self._may_update:
            return
        note_versions = partial(self._note_versions, parameter)
        if self._is_last:  # DDP writes the gradients in a callback, and this one must follow that.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(partial(queue, note_versions))
        else:
            note_versions()

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = (p for group in optimizer.param_groups for p in group["params"])
        if not self._may_update and not set(self._hooks.parameters).isdisjoint(stepped):
            self.mistake = Stage.CHANGED_WEIGHTS

    def _note_versions(self, parameter: torch.Tensor) -> None:
        self._versions = parameter._version, _gradient_version(parameter)

    def _expect_same_gradient(self, stack: ExitStack) -> None:
        """Checks, just before this pass adds to the watched gradient, that nothing else has."""
        watched = self._hooks.latest
        if watched is None or not watched.requires_grad or watched.grad is None:
            return
        before = _gradient_version(watched)
        shares_version = self._hooks.ddp.gradient_as_bucket_view  # With its whole bucket.

        def check(_: torch.Tensor) -> None:
            now = _gradient_version(watched)
            is_changed = now is None or (now != before and not shares_version)
            if is_changed and not checked:
                self.mistake = Stage.CHANGED_GRADIENTS
            checked.append(True)

        checked: list[bool] = []
        stack.enter_context(watched.register_hook(check))  # type: ignore[no-untyped-call, unused-ignore]


def _gradient_version(parameter: torch.Tensor) -> int | None:
    return None if parameter.grad is None else parameter.grad._version
