"""Workers, random augmentation and saved states."""

import json
import os
import random

import numpy as np
import pytest
import torch
from ranks import Clock, loss_of, make_data, make_ddp, on_ranks, run_step, weights_of
from torch.utils.data import Dataset, Subset, get_worker_info

import yoke


class Tagged(Dataset):
    """A sample's third part tells who read it, and what the data set held then."""

    def __init__(self) -> None:
        self.data, self.epoch, self.worker = make_data(64), -1, -1

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple:
        return *self.data[index][:2], torch.tensor([self.epoch, self.worker, os.getpid()])


def name_worker(worker: int) -> None:
    get_worker_info().dataset.worker = worker


def tags_by_epoch(_rank: int, options: dict) -> list[set[tuple]]:
    ddp, dataset, epochs = make_ddp(), Tagged(), []
    loader = yoke.torch.Loader(
        ddp, dataset, 8, num_workers=1, worker_init_fn=name_worker, **options
    )
    for dataset.epoch in range(3):
        epochs.append({tuple(tag) for step in loader for tag in run_step(ddp, step)[0]})
    return epochs


@pytest.mark.parametrize(
    ("options", "epochs"), [({}, [0, 1, 2]), ({"persistent_workers": True}, [0, 0, 0])]
)
def test_workers_live_as_long_as_a_data_loaders(options: dict, epochs: list[int]) -> None:
    (tags,) = on_ranks(1, tags_by_epoch, options)
    assert [[tag[:2] for tag in epoch] for epoch in tags] == [[(epoch, 0)] for epoch in epochs]
    assert len(set.union(*tags)) == len(set(epochs))


class Augmented(Dataset):
    """A sample's third part is its index, and the numbers that it drew."""

    def __init__(self) -> None:
        self.data = make_data(48)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple:
        features, label, _ = self.data[index]
        drawn = torch.rand(()).item(), random.random(), np.random.rand()
        return features + sum(drawn), label, torch.tensor([index, *drawn], dtype=torch.float64)


def train_augmented(
    rank: int,
    steps: int,
    options: dict,
    saved: tuple | None = None,
    seed: int = 0,
) -> tuple[list[float], list[list[float]], tuple]:
    """Returns the weights, the numbers that were drawn, and a checkpoint."""
    ddp, drawn = make_ddp(), []
    Clock().charge(ddp.module, 1 + (2 if saved is None else 0.1) * rank)  # The speeds differ.
    torch.manual_seed(seed + rank)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    loader = yoke.torch.Loader(ddp, Subset(Augmented(), range(48)), 16, **options)
    if saved is not None:
        ddp.load_state_dict(saved[0])
        loader.load_state_dict(json.loads(saved[1]))
        torch.set_rng_state(saved[2])
        random.setstate(saved[3])
        np.random.set_state(saved[4])
    while steps > 0:
        for step in loader:
            drawn += sum(run_step(ddp, step), [])
            optimizer.step()
            if (steps := steps - 1) == 0:
                break
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
    return weights_of(ddp), drawn, (ddp.state_dict(), json.dumps(loader.state_dict()), *generators)


def whole_and_resumed(rank: int, options: dict) -> list[list[float]]:
    runs = [train_augmented(rank, 9, options)[0]]
    for stop in (3, 4):  # At an epoch's end, and inside one.
        saved = train_augmented(rank, stop, options)[2]
        runs.append(train_augmented(rank, 9 - stop, options, saved, seed=5)[0])
    return runs


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "shares": [3, 1]}])
def test_a_resume_repeats_the_random_augmentation(options: dict) -> None:
    whole, *resumed = on_ranks(2, whole_and_resumed, options)[0]
    for weights in resumed:
        assert weights == pytest.approx(whole, rel=0, abs=1e-12)


def numbers_drawn(rank: int) -> list[list[float]]:
    return [draws for seed in (0, 7) for draws in train_augmented(rank, 6, {}, seed=seed)[1]]


def test_augmentation_differs_by_sample_generator_epoch_and_seed() -> None:
    numbers = np.array(sum(on_ranks(2, numbers_drawn), []))[:, 1:]
    assert len(np.unique(numbers)) == numbers.size == 2 * 2 * 48 * 3
    assert numbers.mean(0) == pytest.approx([0.5] * 3, abs=0.07)
    assert np.corrcoef(numbers.T) == pytest.approx(np.eye(3), abs=0.25)


def numbers_of_the_model(_rank: int) -> list[float]:
    ddp, numbers = make_ddp(), []
    for step in yoke.torch.Loader(ddp, Augmented(), 16, generator=torch.Generator()):
        for batch, _ in step:
            loss_of(ddp, batch).backward()
            numbers.append(torch.rand(()).item())
    make_ddp()  # It seeds the generator as before.
    assert numbers == [torch.rand(()).item() for _ in numbers]
    return numbers


def test_reading_samples_leaves_the_programs_generator_alone() -> None:
    assert len(on_ranks(1, numbers_of_the_model)[0]) == 3


# yoke 0.2.0 saved this on two ranks, and went on with these samples.
RELEASED_STATE = {
    "samples": 20,
    "global_batch": 8,
    "seed": 3,
    "shuffle": True,
    "drop_last": False,
    "version": 1,
    "step": 4,
    "speeds": (
        "yoke-speeds 1\n"
        "training%20step cpu@0 3 2 0.002 -1\n"
        "training%20step cpu@0 4 6 0.006 -1\n"
        "training%20step cpu@1 3 2 0.005999999999999998 -1\n"
        "training%20step cpu@1 4 2 0.006000000000000002 -1\n"
        "end 4\n"
    ),
}
RELEASED_BATCHES = [
    [12, 9, 19, 4, 17, 7, 2, 16],
    [13, 6, 5, 18],
    [14, 17, 1, 15, 12, 5, 18, 11],
    [8, 6, 19, 13, 7, 3, 4, 16],
    [9, 0, 10, 2],
]


def go_on(_rank: int) -> list[tuple[list[int], list[int]]]:
    ddp = make_ddp()
    loader = yoke.torch.Loader(ddp, make_data(20), 8, seed=3)
    loader.load_state_dict(RELEASED_STATE)
    return [(step.shares, sum(run_step(ddp, step), [])) for _ in range(2) for step in loader]


def test_a_released_state_goes_on_with_the_same_samples_and_speeds() -> None:
    first, second = on_ranks(2, go_on)
    assert [a[1] + b[1] for a, b in zip(first, second, strict=True)] == RELEASED_BATCHES
    assert first[0][0] == [6, 2]
