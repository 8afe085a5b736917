"""What would give wrong weights in the loop over micro-batches is an error, and nothing else is."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from ranks import loss_of, make_data, make_model, on_ranks, outcomes, weights_of, with_sync_norm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import yoke

UNEVEN = {"samples": 32, "limit": 4, "shares": [3, 1]}  # Three passes.
ONE_PASS = {"samples": 32, "shares": [3, 1]}
IDLE = {"samples": 33, "shares": [3, 1]}  # The last batch leaves a rank only a repeat.

MISTAKES = [
    ("steps inside", UNEVEN, "optimizer.step() after"),
    ("updates by hand inside", UNEVEN, "optimizer.step() after"),
    ("clears first", UNEVEN, "zero_grad() before"),
    ("clears first", UNEVEN | {"bucket_view": True}, "zero_grad() before"),
    ("zeroes before backward", UNEVEN, "zero_grad() before"),
    ("clips inside", UNEVEN, "clip after"),
    ("calls the model", UNEVEN, "as in ddp(x)"),
    ("calls the model", ONE_PASS, "as in ddp(x)"),
    ("calls the model", UNEVEN | {"sync_norm": True}, "as in ddp(x)"),
    ("calls the model on rank 1", UNEVEN, "rank 1 ran a backward pass"),
    ("calls the model on rank 1", UNEVEN | {"sync_norm": True}, "rank 1 ran a backward pass"),
    ("calls the model afterwards", ONE_PASS, "as in ddp(x)"),
]
HARMLESS = [
    ("steps inside", ONE_PASS),
    ("clears first", ONE_PASS),
    ("clips inside", ONE_PASS),
    ("steps inside", IDLE),
    ("updates by hand inside", IDLE),
    ("clears first", IDLE),
    ("clips inside", IDLE),
    ("calls forward", UNEVEN),
    ("calls the model without gradients", UNEVEN),
    ("steps another optimizer", UNEVEN),
    ("accumulates over steps", UNEVEN),
    ("copies the model", UNEVEN),
    ("checkpoints", UNEVEN | IDLE),
    ("follows the docs", UNEVEN | IDLE | {"bucket_view": True}),
]


def train(
    habit: str, samples: int, bucket_view: bool = False, sync_norm: bool = False, **options: object
) -> list[float]:
    ddp = DistributedDataParallel(make_model(), gradient_as_bucket_view=bucket_view)
    ddp = with_sync_norm() if sync_norm else ddp
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    other = torch.optim.SGD(make_model().parameters())
    forward = {
        "calls the model": ddp.module,
        "calls the model on rank 1": (ddp, ddp.module)[dist.get_rank()],
        "calls forward": ddp.forward,
    }.get(habit, ddp)
    if habit == "checkpoints":
        layer = ddp.module[-1].forward
        ddp.module[-1].forward = lambda x: checkpoint(layer, x, use_reentrant=True)
    loader = yoke.torch.Loader(ddp, make_data(samples), 16, **options)
    for _ in range(2):
        for number, step in enumerate(loader):
            is_held = habit == "accumulates over steps" and number == 0
            if habit not in ("clears first", "accumulates over steps"):
                optimizer.zero_grad()
            with ddp.no_sync() if is_held else nullcontext():
                for batch, weight in step:
                    if habit == "clears first":
                        optimizer.zero_grad()
                    loss = loss_of(forward, batch) * weight
                    if habit == "zeroes before backward":
                        optimizer.zero_grad(set_to_none=False)
                    loss.backward()
                    after_backward(habit, ddp.module, batch, optimizer, other)
            if not is_held and habit not in ("steps inside", "updates by hand inside"):
                optimizer.step()
            if habit == "copies the model":
                copy.deepcopy(ddp.module)
    return weights_of(ddp)


def after_backward(
    habit: str,
    model: torch.nn.Module,
    batch: list[torch.Tensor],
    optimizer: torch.optim.Optimizer,
    other: torch.optim.Optimizer,
) -> None:
    if habit == "steps inside":
        optimizer.step()
    elif habit == "steps another optimizer":
        other.step()
    elif habit == "clips inside":
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    elif habit == "calls the model afterwards":
        loss_of(model, batch).backward()
    with torch.no_grad():
        if habit == "calls the model without gradients":
            loss_of(model, batch)
        elif habit == "updates by hand inside":
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad


def try_all(_rank: int) -> list[str | list[float]]:
    results: list[str | list[float]] = []
    for habit, options, *_ in MISTAKES + HARMLESS:
        try:
            results.append(train(habit, **options))
        except yoke.Error as problem:
            results.append(str(problem))
    return results


@pytest.fixture(scope="module")
def results() -> list[tuple]:
    """Each case's outcome on both ranks."""
    return list(zip(*on_ranks(2, try_all), strict=True))


@pytest.mark.parametrize("case", range(len(MISTAKES)), ids=[case[0] for case in MISTAKES])
def test_a_mistake_is_an_error_on_every_rank(results: list[tuple], case: int) -> None:
    assert all(MISTAKES[case][2] in result for result in results[case])


@pytest.mark.parametrize("case", range(len(HARMLESS)), ids=[case[0] for case in HARMLESS])
def test_a_harmless_habit_trains(results: list[tuple], case: int) -> None:
    first, second = results[len(MISTAKES) + case]
    assert isinstance(first, list), first
    assert first == second != weights_of(make_model())


def with_one_stray_pass(rank: int) -> None:
    ddp = DistributedDataParallel(make_model())
    for number, step in enumerate(yoke.torch.Loader(ddp, make_data(48), 16, shares=[1, 1])):
        for batch, _ in step:
            loss_of(ddp, batch).backward()
            if number == rank == 1:
                loss_of(ddp.module, batch).backward()


def test_a_mistake_after_the_last_pass_of_a_later_step_is_an_error_too() -> None:
    for result in outcomes(2, with_one_stray_pass):
        assert "rank 1 ran a backward pass in step 1" in str(result)
