"""Makes the rest of a training loop harmless after the ranks have agreed to skip a step."""

from contextlib import ExitStack

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import Error
from ._model import Model


def discard_gradients(model: Model, stack: ExitStack) -> None:
    """Leaves zeros, which clipping and GradScaler accept, and hides even those from optimizers.

    An optimizer would apply momentum and weight decay to a gradient of zeros.
    """
    parameters = model.trainable()

    def clear(*_: object) -> None:
        for parameter in parameters:
            parameter.grad = None

    for p in parameters:
        p.grad = torch.zeros_like(p if p.grad is None else p.grad)
        stack.enter_context(p.register_hook(_refuse))  # type: ignore[no-untyped-call, unused-ignore]
    stack.enter_context(register_optimizer_step_pre_hook(clear))
    stack.callback(clear)


def _refuse(_: torch.Tensor) -> None:
    raise Error(
        "yoke: this step was skipped, because a micro-batch had no backward pass. Call backward() "
        "inside the loop over the micro-batches. After that loop, check step.skipped first."
    )
