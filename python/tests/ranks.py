"""Runs a function on several gloo ranks, and holds the small model that the tests train."""

import multiprocessing
import tempfile
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.queues import Queue
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import yoke

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["yoke.torch", "torch._dynamo", "pytest"])
_HANG_SECONDS = 120


def _main(
    store: str, rank: int, size: int, results: Queue, function: Callable, args: tuple
) -> None:
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # For the DataLoader's workers.
    timeout = timedelta(seconds=2 * _HANG_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    try:
        results.put((rank, function(rank, *args)))
    except Exception as problem:
        results.put((rank, problem))
    multiprocessing.Event().wait()  # A rank that exited would end the others' hang.


def outcomes(size: int, function: Callable, *args: object) -> list[Any]:
    """Returns what each rank returned or raised. Raises queue.Empty if one hangs."""
    results = _CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _CONTEXT.Process(
                target=_main, args=(f"{folder}/store", r, size, results, function, args)
            )
            for r in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            by_rank = dict(results.get(timeout=_HANG_SECONDS) for _ in ranks)
        finally:
            for process in ranks:
                process.kill()
    return [by_rank[rank] for rank in range(size)]


def on_ranks(size: int, function: Callable, *args: object) -> list[Any]:
    results = outcomes(size, function, *args)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def make_data(samples: int) -> TensorDataset:
    """Each sample is its features, its class and its own index."""
    random = torch.Generator().manual_seed(1)
    features = torch.randn(samples, 6, dtype=torch.float64, generator=random)
    return TensorDataset(
        features, torch.randint(3, [samples], generator=random), torch.arange(samples)
    )


def make_model(*middle: torch.nn.Module) -> torch.nn.Module:
    torch.manual_seed(2)
    layers = torch.nn.Linear(6, 8), *middle, torch.nn.Tanh(), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers).double()


def make_ddp(*middle: torch.nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(make_model(*middle))


def loss_of(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def run_step(ddp: DistributedDataParallel, step: yoke.torch.Step) -> list[list[int]]:
    """Leaves the step's gradients, and returns the samples of each micro-batch."""
    ddp.zero_grad()
    seen = []
    for batch, weight in step:
        (loss_of(ddp, batch) * weight).backward()
        seen.append(batch[2].tolist())
    return seen
