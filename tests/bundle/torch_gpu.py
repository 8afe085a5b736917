"""Usage: torch_gpu.py timing|probe

Checks the parts of yoke.torch that differ on a GPU. They need no compiled code, so the bundle has
them as plain files in a package beside this one. Exits with 77 if torch sees no GPU.
"""

import sys
import time

try:
    import torch
except ImportError:
    print("python3 has no torch")
    sys.exit(77)

from yoke.torch._clock import Mark, StepClock
from yoke.torch._probe import largest_batch


def check_timing(device: torch.device) -> str:
    """The clock must give the GPU's time for work that the host did not wait for."""
    matrix = torch.rand(4096, 4096, device=device)

    def work(products: int) -> None:
        for _ in range(products):
            torch.mm(matrix, matrix)

    work(20)
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    clock = StepClock(0, device)
    work(150)
    clock.mark_gradient()
    work(50)
    clock.end = Mark(device)
    assert not clock.is_reached(), "the clock waited for the GPU"
    torch.cuda.synchronize(device)
    elapsed = time.perf_counter() - start
    assert clock.is_reached(), "the clock's events were not reached"
    busy, _, waiting = clock.seconds()
    assert 0.9 < (busy + waiting) / elapsed < 1.01, f"{busy} + {waiting} s, of {elapsed} s"
    assert 2.4 < busy / waiting < 3.6, f"{busy} s should be three times {waiting} s"
    return f"{1e3 * busy:.0f} ms and {1e3 * waiting:.0f} ms, of {1e3 * elapsed:.0f} ms"


def check_probe(device: torch.device) -> str:
    """The probe must find what fits, by running out of memory, and must then give it all back."""
    free, _ = torch.cuda.mem_get_info(device)
    sample, held = free // 21, torch.cuda.memory_allocated(device)

    def step(n: int) -> None:
        torch.zeros(n * sample, dtype=torch.uint8, device=device)

    found = largest_batch(step, 1000, device=device, margin_bytes=5 * sample // 2)
    assert found == 18, f"18 samples fit beside the margin, and not {found}"
    assert torch.cuda.memory_allocated(device) == held, "the probe kept memory"
    step(found + 2)

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout()).to(device)
    before = [value.clone() for value in model.state_dict().values()]
    random_state = torch.cuda.get_rng_state(device)
    largest_batch(
        lambda n: model(torch.rand(n, 4, device=device)).sum().backward(), 8, device=device
    )
    assert all(map(torch.equal, before, model.state_dict().values())), "the probe changed the model"
    assert all(p.grad is None for p in model.parameters()), "the probe left gradients"
    assert torch.equal(random_state, torch.cuda.get_rng_state(device)), "the probe drew numbers"
    return f"{found} samples of {sample >> 20} MiB"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("torch sees no GPU")
        sys.exit(77)
    check = {"timing": check_timing, "probe": check_probe}[sys.argv[1]]
    results = [check(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]
    print("result:", "; ".join(results))
