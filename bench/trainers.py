"""Usage: trainers.py FILE

Times Transformers' Trainer and Lightning, with and without yoke, on two gloo ranks of which one is
three times slower, and writes the figures to the file in Google Benchmark's format.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import lightning
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader

import yoke.lightning
import yoke.transformers

BATCH, STEPS, SETTLING_STEPS, ROUNDS = 64, 24, 9, 3
SLOWNESS = [1, 3]
STEP_SECONDS = 0.05  # Of sleep, when each rank has its true share.
Data = Any  # A list of samples, which is a data set to every tool here.


class Steady(nn.Module):
    """Waits for a fixed time for each sample, in each pass, as a host does for its GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(28 * 28, 10)
        rate = sum(1 / slowness for slowness in SLOWNESS)
        self.sample_seconds = SLOWNESS[dist.get_rank()] * STEP_SECONDS * rate / BATCH

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        seconds = len(images) * self.sample_seconds
        time.sleep(seconds / 3)
        loss = nn.functional.cross_entropy(self.layer(images), labels)
        loss.register_hook(lambda _: time.sleep(seconds * 2 / 3))  # type: ignore[no-untyped-call, unused-ignore]
        return {"loss": loss}


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, optimizer: Callable[[nn.Module], torch.optim.Optimizer]) -> None:
        super().__init__()
        self.model, self.make_optimizer = Steady(), optimizer

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self)


class Timer:
    """Makes the optimizer, and notes when each of its updates ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
        optimizer.register_step_post_hook(lambda *_: self.times.append(time.perf_counter()))
        return optimizer

    def step_seconds(self) -> float:
        return median(later - earlier for earlier, later in pairwise(self.times[SETTLING_STEPS:]))


def ideal_seconds(data: Data) -> float:
    """Both ranks run a bare loop on their true shares, with no communication and no waiting."""
    share = round(BATCH / SLOWNESS[dist.get_rank()] / sum(1 / s for s in SLOWNESS))
    model, timer = Steady(), Timer()
    optimizer = timer.optimizer(model)
    for _, batch in zip(range(STEPS), DataLoader(data, share, shuffle=True), strict=False):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    rate = torch.tensor(share / timer.step_seconds())
    dist.all_reduce(rate)
    return BATCH / rate.item()


def in_transformers(data: Data, with_yoke: bool, folder: str) -> float:
    model, timer = Steady(), Timer()
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH // 2,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    kind: Any = yoke.transformers.Trainer if with_yoke else transformers.Trainer
    optimizers = timer.optimizer(model), None
    trainer = kind(model=model, args=args, train_dataset=data, optimizers=optimizers)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return timer.step_seconds()


def in_lightning(data: Data, with_yoke: bool, folder: str) -> float:
    timer = Timer()
    trainer = lightning.Trainer(
        strategy=yoke.lightning.Strategy() if with_yoke else "ddp",
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(timer.optimizer), DataLoader(data, BATCH // 2, shuffle=True))
    return timer.step_seconds()


def main(rank: int, folder: str, output: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    data = [{"images": torch.rand(28 * 28), "labels": i % 10} for i in range(BATCH * STEPS)]
    ideal, entries = ideal_seconds(data), []
    for name, run in {"transformers": in_transformers, "lightning": in_lightning}.items():
        rounds = [(run(data, False, folder), run(data, True, folder)) for _ in range(ROUNDS)]
        stock, uneven = (median(seconds) for seconds in zip(*rounds, strict=True))
        entries.append(
            {
                "name": f"trainers/{name}/one_slow",
                "ideal_ms": 1e3 * ideal,
                "stock_of_ideal": ideal / stock,
                "yoke_of_ideal": ideal / uneven,
                "yoke_over_stock": uneven / stock,
            }
        )
    if rank == 0:
        output.write_text(json.dumps({"context": {"machine": "this CPU"}, "benchmarks": entries}))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # The ranks are forked, so that they do not each import the trainers.
        torch.multiprocessing.start_processes(  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
            main, (folder, Path(sys.argv[1])), 2, start_method="fork"
        )
