"""The recipe in docs/accelerate.md gives the weights of a plain loop in one process."""

import os
import re
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from ranks import make_data, make_model, on_ranks, weights_of
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import yoke.torch

PAGE = Path(__file__).parents[3] / "docs/accelerate.md"
EPOCHS = 3


def make_job() -> dict[str, Any]:
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "dataset": TensorDataset(*make_data(33).tensors[:2]),  # The last batch has one sample.
        "loss_fn": lambda logits, y: 3 * cross_entropy(logits, y),  # So that clipping matters.
    }


def run_page(**settings: object) -> dict[str, Any]:
    [block] = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    names = make_job() | {"shares": None, "limit": None, "resume_from": None, "epochs": EPOCHS}
    names |= settings
    exec(compile(block, PAGE, "exec"), names)
    names["accelerator"].wait_for_everyone()
    return {"weights": weights_of(names["model"]), "shares": names["step"].shares}


def plain_loop() -> list[float]:
    """Uses a Loader for the order of the samples only."""
    model, optimizer, scheduler, dataset, loss_fn = make_job().values()
    order = yoke.torch.Loader(model, dataset, global_batch=16)
    batches = [batch for _ in range(EPOCHS) for step in order for batch, _ in step]
    assert [len(y) for _, y in batches] == [16, 16, 1] * EPOCHS
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return weights_of(model)


def on_two_ranks(rank: int, folder: Path) -> list[dict[str, Any]]:
    os.environ |= {"ACCELERATE_USE_CPU": "true", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    return [
        run_page(folder=folder, shares=[3, 1], limit=5),
        run_page(folder=folder / "resumed", shares=[1, 7], resume_from=folder / "epoch-1"),
        run_page(folder=folder / "measured"),
    ]


def alone(_rank: int, folder: Path) -> list[dict[str, Any]]:
    dist.destroy_process_group()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    return [
        run_page(folder=folder / "alone", limit=5),
        run_page(folder=folder / "alone again", resume_from=folder / "epoch-2"),
    ]


def test_the_recipe_matches_a_plain_loop(tmp_path: Path) -> None:
    expected = pytest.approx(plain_loop(), rel=0, abs=1e-12)
    for size, function in [(2, on_two_ranks), (1, alone)]:
        for run in sum(on_ranks(size, function, tmp_path), []):
            assert len(run["shares"]) == size
            assert run["weights"] == expected
