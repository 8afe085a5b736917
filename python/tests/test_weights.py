"""Training with a Loader gives the weights of one process."""

import json
import random
from collections.abc import Callable
from typing import Any

import pytest
import torch
from ranks import loss_of, make_data, make_ddp, make_model, on_ranks, run_step, weights_of
from torch.nn.parallel import DistributedDataParallel

import yoke

SAMPLES, BATCH, EPOCHS = 97, 16, 3  # Each epoch ends with a batch of 1.
STEPS = 7


class Restless:
    """Changes the shares at every step, and often leaves a rank with nothing."""

    def __init__(self) -> None:
        self._random = random.Random(3)

    def weights(self, devices: list[yoke.DeviceInfo], _work: yoke.Workload) -> list[float]:
        return [self._random.random() ** 3 + 1e-3 for _ in devices]


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(rank: int, options: list[dict], state: dict | None = None, steps: int = -1) -> dict:
    ddp = make_ddp()
    optimizer = make_optimizer(ddp)
    loader = yoke.torch.Loader(ddp, make_data(SAMPLES), BATCH, **options[rank])
    if state is not None:
        ddp.load_state_dict(
            {name: torch.tensor(v, dtype=torch.float64) for name, v in state["model"].items()}
        )
        for parameter, momentum in zip(ddp.parameters(), state["momentum"], strict=True):
            optimizer.state[parameter]["momentum_buffer"] = torch.tensor(
                momentum, dtype=torch.float64
            )
        loader.load_state_dict(state["loader"])
    seen: list[list[list[int]]] = []
    while loader.epoch < EPOCHS and len(seen) != steps:
        for step in loader:
            seen.append(run_step(ddp, step))
            optimizer.step()
            if len(seen) == steps:
                break
    return {
        "seen": seen,
        "weights": weights_of(ddp),
        "model": {name: value.tolist() for name, value in ddp.state_dict().items()},
        "momentum": [optimizer.state[p]["momentum_buffer"].tolist() for p in ddp.parameters()],
        "loader": json.loads(json.dumps(loader.state_dict())),
    }


def batches_of(results: list[dict]) -> list[list[int]]:
    by_step = zip(*(result["seen"] for result in results), strict=True)
    return [[i for rank in step for micro_batch in rank for i in micro_batch] for step in by_step]


def check(results: list[dict], batches: list[list[int]], loss: Callable = loss_of) -> None:
    assert [len(batch) for batch in batches] == ([BATCH] * (STEPS - 1) + [1]) * EPOCHS
    orders = [sum(batches[e * STEPS : (e + 1) * STEPS], []) for e in range(EPOCHS)]
    assert all(sorted(order) == list(range(SAMPLES)) for order in orders)
    assert orders[0] != orders[1]

    model, data = make_model(), make_data(SAMPLES)
    optimizer = make_optimizer(model)
    for batch in batches:
        optimizer.zero_grad()
        loss(model, data[batch]).backward()
        optimizer.step()
    assert weights_of(model) != pytest.approx(weights_of(make_model()), abs=0.01)
    for result in results:
        assert result["weights"] == pytest.approx(weights_of(model), rel=0, abs=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        [{}],
        [{"limit": 3}, {"num_workers": 2}, {"limit": 1, "num_workers": 1, "prefetch_factor": 1}],
        [
            {"policy": Restless(), "min_share": 0, **own}
            for own in ({"limit": 3}, {"num_workers": 3}, {"limit": 2, "num_workers": 1})
        ],
    ],
    ids=["one rank", "measured", "restless"],
)
def test_weights_are_those_of_one_process(options: list[dict]) -> None:
    results = on_ranks(len(options), train, options)
    check(results, batches_of(results))
    for result, own in zip(results, options, strict=True):
        assert max(len(b) for step in result["seen"] for b in step) <= own.get("limit", BATCH)


def test_fixed_shares_are_kept() -> None:
    results = on_ranks(3, train, [{"shares": [2, 1, 1], "limit": 5}] * 3)
    check(results, batches_of(results))
    assert [[len(b) for b in result["seen"][0]] for result in results] == [[4, 4], [2, 2], [2, 2]]


@pytest.mark.parametrize("steps", [STEPS, 10])
def test_a_resume_on_other_ranks_goes_on_where_it_stopped(steps: int) -> None:
    before = on_ranks(2, train, [{"limit": 3, "num_workers": 2}, {}], None, steps)
    assert before[0]["loader"] == before[1]["loader"]
    after = on_ranks(3, train, [{}, {"num_workers": 1}, {"limit": 2}], before[0])
    check(after, batches_of(before) + batches_of(after))


def token_mask(batch: list[torch.Tensor]) -> torch.Tensor:
    """Gives a sample from 0 to 3 tokens."""
    return torch.arange(3) < batch[2][:, None] % 4


def token_loss(model: torch.nn.Module, batch: Any) -> torch.Tensor:  # noqa: ANN401
    losses = (model(batch[0]) - batch[0][:, :3]).square()[token_mask(batch)]
    return losses.mean()


def token_gradients(rank: int) -> list[list[float]]:
    ddp = make_ddp()
    options = {"shares": [3, 1], "shuffle": False, "tokens": lambda b: token_mask(b).sum()}
    gradients = []
    for step in yoke.torch.Loader(ddp, make_data(32), 16, [5, 1][rank], **options):
        ddp.zero_grad()
        for batch, weight in step:
            (token_loss(ddp, batch) * weight).backward()
        gradients.append(ddp.module[0].weight.grad.flatten().tolist())
    return gradients


def test_a_loss_over_tokens_is_weighted_by_tokens() -> None:
    for gradients in on_ranks(2, token_gradients):
        for first, gradient in zip((0, 16), gradients, strict=True):
            model = make_model()
            token_loss(model, make_data(32)[first : first + 16]).backward()
            assert gradient == pytest.approx(model[0].weight.grad.flatten().tolist(), abs=1e-12)


def with_ddp_options(_rank: int, options: dict) -> tuple[list[float], int]:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    ddp, calls = DistributedDataParallel(make_model(), **options), []

    def hook(state, bucket):  # noqa: ANN001, ANN202 (DDP refuses annotations that are not its own.)
        calls.append(bucket.index())
        return allreduce_hook(state, bucket)

    ddp.register_comm_hook(None, hook)
    for step in yoke.torch.Loader(ddp, make_data(33), 16, 3, shares=[3, 1], shuffle=False):
        run_step(ddp, step)
    return ddp.module[0].weight.grad.flatten().tolist(), calls.count(0)


@pytest.mark.parametrize("option", ["find_unused_parameters", "gradient_as_bucket_view"])
def test_ddps_options_and_its_hook_stay_the_users(option: str) -> None:
    model = make_model()
    loss_of(model, make_data(33)[32:]).backward()
    for gradient, calls in on_ranks(2, with_ddp_options, {option: True}):
        assert gradient == pytest.approx(model[0].weight.grad.flatten().tolist(), abs=1e-12)
        assert calls == 3


class WithSpareLayer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.used, self.spare = make_model(), torch.nn.Linear(2, 2).double()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.used(x)


def with_unused_parameters(_rank: int) -> None:
    unused = {"find_unused_parameters": True}
    for options in (unused, unused | {"gradient_as_bucket_view": True}, {"static_graph": True}):
        ddp, alone, data = (
            DistributedDataParallel(WithSpareLayer(), **options),
            WithSpareLayer(),
            make_data(33),
        )
        alone.load_state_dict(ddp.module.state_dict())
        optimizer = torch.optim.AdamW([*ddp.parameters(), *alone.parameters()], weight_decay=0.5)
        loader = yoke.torch.Loader(ddp, data, 16, shares=[1, 1], shuffle=False)
        for _ in range(2):
            for number, step in enumerate(loader):
                run_step(ddp, step)
                assert ddp.module.spare.weight.grad is None, (options, step.shares)
                alone.zero_grad()
                loss_of(alone, data[16 * number : 16 * number + 16]).backward()
                optimizer.step()
        assert weights_of(ddp) == pytest.approx(weights_of(alone), rel=0, abs=1e-12)


def test_an_idle_rank_gives_unused_parameters_no_gradient() -> None:
    on_ranks(2, with_unused_parameters)


def running_means(_rank: int, shares: list[int]) -> list[float]:
    ddp = make_ddp(torch.nn.BatchNorm1d(8))
    for step in yoke.torch.Loader(ddp, make_data(48), 16, shares=shares, shuffle=False):
        run_step(ddp, step)
    return ddp.module[1].running_mean.tolist()


@pytest.mark.parametrize("first", [0, 2])
def test_running_statistics_come_from_large_micro_batches(first: int) -> None:
    model, features = make_model(torch.nn.BatchNorm1d(8)), make_data(48).tensors[0]
    for batch in features.split(16):
        model(batch[first:])
    for means in on_ranks(2, running_means, [first, 16 - first]):
        assert means == pytest.approx(model[1].running_mean.tolist(), abs=1e-12)
