"""Usage: uneven_batches.py FILE

Times yoke.torch.Loader beside plain DistributedDataParallel, on two gloo ranks with a core each,
and writes the figures to the file in Google Benchmark's format.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise, product
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import yoke.torch

BATCH, STEPS, ROUNDS = 256, 24, 5
RANKS = {"equal": [1, 1], "one_slow": [1, 3]}  # How slow each is.
MicroBatches = Iterable[tuple[list[torch.Tensor], float]]


class Convolutions(nn.Module):
    """Real work. A slow rank repeats it, to the same end. Its times vary with the cores."""

    def __init__(self, slowness: int) -> None:
        super().__init__()
        layers = [nn.Conv2d(16 if i else 1, 16, 3, padding=1) for i in range(3)]
        self.layers = nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU())))
        self.slowness = slowness

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Parts of 8 stay in the cache, so that a sample costs the same in any share.
        parts = torch.split(images, 8) * self.slowness
        return torch.stack([self.layers(x).sum() for x in parts]).mean() * 8 / len(images)


class Steady(nn.Module):
    """Waits for a fixed time for each sample, in each pass, as a host does for its GPU."""

    def __init__(self, slowness: int) -> None:
        super().__init__()
        self.layer, self.slowness = nn.Linear(28 * 28, 10), slowness

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        seconds = len(images) * self.slowness * 0.05 / (BATCH / 2)
        time.sleep(seconds / 3)
        out: torch.Tensor = self.layer(images.flatten(1)).mean()
        out.register_hook(lambda _: time.sleep(seconds * 2 / 3))  # type: ignore[no-untyped-call, unused-ignore]
        return out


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


def one_round(
    data: TensorDataset, model: Callable[[int], nn.Module], slowness: list[int]
) -> dict[str, float]:
    own = slowness[dist.get_rank()]
    share = round(BATCH / own / sum(1 / s for s in slowness))

    def in_ddp(batch: int) -> float:
        loader = DataLoader(data, batch, shuffle=True)
        steps = islice(whole(loader), STEPS)
        return median(step_seconds(DistributedDataParallel(model(own)), steps)[9:])

    plain, by_hand = in_ddp(BATCH // 2), in_ddp(share)
    ddp = DistributedDataParallel(model(own))
    uneven = step_seconds(ddp, yoke.torch.Loader(ddp, data, BATCH))

    # The ideal is both ranks at once on their true shares, with no communication and no waiting.
    alone = median(step_seconds(model(own), islice(whole(DataLoader(data, share)), 15)))
    rate = torch.tensor(share / alone)
    dist.all_reduce(rate)
    ideal = BATCH / rate.item()
    return {
        "ideal_ms": 1e3 * ideal,
        "ddp_of_ideal": ideal / plain,
        "true_shares_of_ideal": ideal / by_hand,
        "yoke_tenth_step_of_ideal": ideal / uneven[9],
        "yoke_of_ideal": ideal / median(uneven[9:]),
        "yoke_over_ddp": median(uneven[9:]) / plain,
    }


def main(rank: int, store: str, output: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    data, entries = TensorDataset(torch.rand(BATCH * STEPS, 1, 28, 28)), []
    for model, (name, slowness) in product([Steady, Convolutions], RANKS.items()):
        rounds = [one_round(data, model, slowness) for _ in range(ROUNDS)]
        figures = {key: median(r[key] for r in rounds) for key in rounds[0]}
        entries.append({"name": f"torch/{model.__name__.lower()}/{name}"} | figures)
    if rank == 0:
        output.write_text(json.dumps({"context": {"machine": "this CPU"}, "benchmarks": entries}))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (f"{folder}/store", Path(sys.argv[1])), 2)  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
