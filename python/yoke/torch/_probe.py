"""Finds the largest batch that a device holds."""

import gc
from collections.abc import Callable

import torch

from ..errors import CapacityError, InvalidArgument


def largest_batch(
    step: Callable[[int], object],
    most: int,
    *,
    device: torch.device | str | int = "cuda",
    margin_bytes: int = 256 << 20,
) -> int:
    """Returns the largest n, up to `most`, for which `step(n)` does not run out of memory.

    `step` runs a forward and a backward pass on n samples. It must make no collective call, so give
    it the model before DistributedDataParallel wraps that. `margin_bytes` are held meanwhile, for
    what training adds: DDP's copy of the gradients, the optimizer's state, and fragmentation.

    Raises CapacityError if not even the smallest batch fits, and whatever else `step` raises.
    """
    if most < 1 or margin_bytes < 0:
        raise InvalidArgument("yoke: most must be at least 1, and margin_bytes at least 0.")

    def fits(n: int) -> bool:
        try:
            margin = torch.empty(margin_bytes, dtype=torch.uint8, device=device)
            step(n)
            del margin
            return True
        except torch.OutOfMemoryError:
            return False

    # It starts at 2, which BatchNorm needs, and doubles until it must bisect.
    good, bad, n = 0, most + 1, min(2, most)
    while bad - good > 1:
        good, bad = (n, bad) if fits(n) else (good, n)
        gc.collect()
        torch.cuda.empty_cache()
        n = min(2 * good, most) if bad > most else (good + bad) // 2
    if good == 0:
        raise CapacityError(
            f"yoke: not even one sample fits beside a margin of {margin_bytes} bytes. "
            "Lower margin_bytes, or use a smaller model."
        )
    return good
