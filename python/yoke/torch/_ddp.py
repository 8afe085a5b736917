"""The collectives that a step adds to DDP's own."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel


class _NoGradients(torch.autograd.Function):
    """Reaches each parameter with an undefined gradient, which DDP does not count as a use."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:  # noqa: ANN401
        return (None,) * len(ctx.needs_input_grad)


def reduce_nothing(ddp: DistributedDataParallel, parameters: list[torch.Tensor]) -> None:
    """Makes a pass that adds to no gradient, so that DDP joins the other ranks' collectives."""
    attributes = vars(ddp.module)
    own_forward = attributes.get("forward")
    attributes["forward"] = lambda *_: _NoGradients.apply(*parameters)  # type: ignore[no-untyped-call, unused-ignore]
    try:
        with torch.enable_grad():
            ddp(None).backward()  # With device_ids, DDP needs an input to move.
    finally:
        del attributes["forward"]
        if own_forward is not None:
            attributes["forward"] = own_forward


def broadcast_running_statistics(ddp: DistributedDataParallel, source: int) -> None:
    """Gives every rank the norms' buffers of rank `source`, before DDP broadcasts rank 0's."""
    by_type: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for module in ddp.modules():
        if isinstance(module, _NormBase) and module.training:
            for buffer in module.buffers(recurse=False):
                by_type.setdefault((buffer.dtype, buffer.device), []).append(buffer)
    for buffers in by_type.values():
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(flat, dist.get_global_rank(ddp.process_group, source), ddp.process_group)
        parts = flat.split([buffer.numel() for buffer in buffers])  # type: ignore[no-untyped-call, unused-ignore]
        torch._foreach_copy_(buffers, [p.view_as(b) for p, b in zip(parts, buffers, strict=True)])
