"""Hooks on a model, which tell a step how far its passes have come."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol, TypeVar

import torch
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

Hook = TypeVar("Hook", bound=Callable[..., None])


def _not_traced(hook: Hook) -> Hook:
    """Makes torch.compile run a hook as it is."""
    wrapped: Hook = torch.compiler.disable(hook)  # type: ignore[no-untyped-call, unused-ignore]
    return wrapped


class Listener(Protocol):
    def on_ddp_call(self) -> None:
        """DDP is about to broadcast its buffers, and may rebuild its buckets."""

    def on_module_call(self, is_in_ddp: bool) -> None: ...

    def on_sync_norm_start(self, is_backward: bool) -> None: ...

    def on_sync_norm_end(self) -> None: ...

    def on_gradient(self, parameter: torch.Tensor) -> None: ...


class ModelHooks:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self.parameters = [p for p in ddp.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.sync_norms = [m for m in ddp.modules() if isinstance(m, torch.nn.SyncBatchNorm)]
        self.used: set[torch.Tensor] = set()  # The parameters that have ever had a gradient.
        self.latest: torch.Tensor | None = None  # The one whose gradient came last.
        self._listener: Listener | None = None

    def attach(self, stack: ExitStack) -> None:
        """Hooks the parameters, for any number of steps."""
        for parameter in self.parameters:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(self._on_gradient))  # type: ignore[no-untyped-call, unused-ignore]

    def listen(self, listener: Listener, stack: ExitStack) -> None:
        """Hooks the modules for one step only, since their hooks go into copies and pickles."""
        self._listener = listener
        stack.callback(setattr, self, "_listener", None)
        stack.enter_context(self.ddp.register_forward_pre_hook(self._before_ddp))
        stack.enter_context(self.ddp.module.register_forward_pre_hook(self._before_module))
        for norm in self.sync_norms:
            stack.enter_context(norm.register_forward_pre_hook(self._before_norm))
            stack.enter_context(norm.register_forward_hook(self._after_norm))

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if self._listener is not None:
            self.used.add(parameter)
            self.latest = parameter
            self._listener.on_gradient(parameter)

    @_not_traced
    def _before_ddp(self, *_: object) -> None:
        if self._listener is not None:
            self._listener.on_ddp_call()

    @_not_traced
    def _before_module(self, *_: object) -> None:
        if self._listener is not None:
            self._listener.on_module_call(DistributedDataParallel._active_ddp_module is self.ddp)

    @_not_traced
    def _before_norm(self, *_: object) -> None:
        if self._listener is not None:
            self._listener.on_sync_norm_start(is_backward=False)

    @_not_traced
    def _after_norm(self, _: object, inputs: tuple[object, ...], output: torch.Tensor) -> None:
        if (listener := self._listener) is None:
            return
        listener.on_sync_norm_end()
        for node in _nodes_between(inputs, output):
            node.register_prehook(lambda *_: listener.on_sync_norm_start(is_backward=True))
            node.register_hook(lambda *_: listener.on_sync_norm_end())


def _nodes_between(inputs: tuple[object, ...], output: torch.Tensor) -> list[Node]:
    """Returns a module's own part of the autograd graph."""
    seen = {None, *(x.grad_fn for x in inputs if isinstance(x, torch.Tensor))}
    nodes: list[Node] = []
    pending = [output.grad_fn] if inputs else []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            nodes.append(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes
