"""Usage: uneven_batches.py FILE

Times yoke.torch.Loader beside plain DistributedDataParallel, on two gloo ranks with a core each,
and writes the figures to the file in Google Benchmark's format.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import yoke.torch

BATCH, STEPS, ROUNDS = 256, 30, 7
MicroBatches = Iterable[tuple[list[torch.Tensor], float]]


class Model(nn.Module):
    """Its work grows in proportion to the batch. A slow one repeats that work, to the same end."""

    def __init__(self, slowness: int) -> None:
        super().__init__()
        layers = [nn.Conv2d(16 if i else 1, 16, 3, padding=1) for i in range(3)]
        self.layers = nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU())))
        self.slowness = slowness

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Parts of 8 stay in the cache, so that a sample costs the same in any share.
        parts = torch.split(images, 8) * self.slowness
        return (
            torch.stack([self.layers(x).sum() for x in parts]).sum() / self.slowness / len(images)
        )


def step_seconds(model: nn.Module, steps: Iterable[MicroBatches]) -> list[float]:
    """Returns the time of each step, with its loading, its all-reduce and its update."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    dist.barrier()
    times = [time.perf_counter()]
    for step in steps:
        optimizer.zero_grad()
        for (images,), weight in step:
            (model(images) * weight).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return [later - earlier for earlier, later in pairwise(times)]


def whole(loader: DataLoader[tuple[torch.Tensor, ...]]) -> Iterator[MicroBatches]:
    return ([(batch, 1)] for batch in loader)


def one_round(data: TensorDataset, slowness: int) -> dict[str, float]:
    sampler: DistributedSampler[int] = DistributedSampler(data)
    plain_loader = DataLoader(data, BATCH // 2, sampler=sampler)
    ddp = DistributedDataParallel(Model(slowness))
    plain = median(step_seconds(ddp, whole(plain_loader))[9:])
    ddp = DistributedDataParallel(Model(slowness))
    loader = yoke.torch.Loader(ddp, data, BATCH)
    uneven = step_seconds(ddp, loader)

    # The ideal is both ranks at once on their true shares, with no communication and no waiting.
    everyone = [0] * 2
    dist.all_gather_object(everyone, slowness)
    share = round(BATCH / slowness / sum(1 / s for s in everyone))
    alone = median(step_seconds(Model(slowness), islice(whole(DataLoader(data, share)), 15)))
    rate = torch.tensor(share / alone)
    dist.all_reduce(rate)
    ideal = BATCH / rate.item()
    return {
        "ideal_ms": 1e3 * ideal,
        "ddp_of_ideal": ideal / plain,
        "yoke_tenth_step_of_ideal": ideal / uneven[9],
        "yoke_of_ideal": ideal / median(uneven[9:]),
        "yoke_over_ddp": median(uneven[9:]) / plain,
    }


def main(rank: int, store: str, output: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    data, entries = TensorDataset(torch.rand(BATCH * STEPS, 1, 28, 28)), []
    for name, slowness in [("torch/equal", 1), ("torch/one_slow", 1 + 2 * rank)]:
        rounds = [one_round(data, slowness) for _ in range(ROUNDS)]
        entries.append({"name": name} | {key: median(r[key] for r in rounds) for key in rounds[0]})
    if rank == 0:
        output.write_text(json.dumps({"context": {"machine": "this CPU"}, "benchmarks": entries}))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (f"{folder}/store", Path(sys.argv[1])), 2)  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
