"""How shares follow timings. The timings are made up, so that no test depends on the machine."""

import random
import time
from collections.abc import Callable

import pytest
import torch
from ranks import make_data, make_ddp, on_ranks, run_step

import yoke
from yoke.torch._report import explain
from yoke.torch._schedule import Epochs, Schedule
from yoke.torch._votes import Ballot, Stage


def simulate(
    seconds: Callable[[int, int, int], float], steps: int, all_reduce: float = 0, lag: int = 0
) -> tuple[Schedule, list[list[int]]]:
    """`seconds` takes the step, the rank and its share."""
    devices = [yoke.DeviceInfo("card", uuid=str(rank)) for rank in range(2)]
    schedule = Schedule(
        Epochs(10_000, 256, 0, True, False), devices, yoke.ThroughputWeighted(), 2, lag
    )
    ballots, history = [], []
    for step in range(steps):
        schedule.begin(step, ballots)
        shares = schedule.shares[step]
        history += [shares] * (sum(shares) == 256)
        ballots = [
            Ballot(
                Stage.BEGINS,
                step + 1,
                timed_step=step,
                busy=seconds(step, rank, n),
                waiting=all_reduce,
            )
            for rank, n in enumerate(shares)
        ]
    return schedule, history


@pytest.mark.parametrize("seed", range(20))
def test_shares_settle_and_stay_put_under_noise(seed: int) -> None:
    noise = random.Random(seed)

    def seconds(step: int, rank: int, n: int) -> float:
        stall = 10 if step == 0 or (step + 31 * rank) % 67 == seed else 1
        return n * (1 + 2 * rank) * 1e-3 * noise.gauss(1, 0.03) * stall

    _, history = simulate(seconds, 300, lag=seed % 3 * 4)
    assert all(max(a, 3 * b) <= 192 / 0.93 for a, b in history[30:])
    assert len({tuple(shares) for shares in history[30:]}) <= 2


def test_shares_come_back_after_a_stall_of_several_steps() -> None:
    _, history = simulate(lambda step, rank, n: n * (1e-2 if rank and 20 < step < 24 else 1e-3), 35)
    assert history[-1] == pytest.approx([128, 128], abs=6)


def test_shares_follow_a_card_that_slows_down() -> None:
    _, history = simulate(lambda step, rank, n: n * (3e-3 if rank and step > 20 else 1e-3), 35)
    assert history[20] == [128, 128]
    assert history[-1] == pytest.approx([192, 64], abs=4)


def test_a_hopeless_card_keeps_the_least_share() -> None:
    schedule, history = simulate(lambda _, rank, n: n * (1 if rank else 1e-3), 30)
    assert history[-1] == [254, 2]
    assert explain(schedule, [None, None], 2).ranks[1].reason == "the least share"


@pytest.mark.parametrize(("all_reduce", "advised"), [(0.01, False), (0.2, True)])
def test_the_report_says_when_a_card_is_not_worth_its_all_reduce(
    all_reduce: float, advised: bool
) -> None:
    schedule, _ = simulate(lambda _, rank, n: n * (1 + 2 * rank) * 1e-3, 20, all_reduce)
    report = explain(schedule, [50, None], 2)
    assert [(rank.samples, rank.micro_batches) for rank in report.ranks] == [(192, 4), (64, 1)]
    assert (report.seconds, report.efficiency) == pytest.approx((0.192 + all_reduce, 1))
    assert "3.0x faster" in str(report)
    assert ("With only rank 0, a step should take 65%" in str(report)) == advised


def with_made_up_clock(rank: int) -> list[int]:
    """The clock moves in the forward pass, and also in the all-reduce, where ranks wait."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    now = [0.0]
    time.perf_counter = lambda: now[0]
    ddp = make_ddp()

    def forward(_module: torch.nn.Module, inputs: tuple, _output: object) -> None:
        now[0] += len(inputs[0]) * (1 + 2 * rank) * 1e-3

    def wait(state, bucket):  # noqa: ANN001, ANN202 (DDP refuses annotations that are not its own.)
        now[0] += 0.5 - 0.4 * rank
        return allreduce_hook(state, bucket)

    ddp.module.register_forward_hook(forward)
    ddp.register_comm_hook(None, wait)
    loader = yoke.torch.Loader(ddp, make_data(640), 64, 20)
    for step in loader:
        run_step(ddp, step)
    assert loader.report().all_reduce_seconds == pytest.approx(0.1)
    return step.shares


def test_the_wait_for_other_ranks_is_not_counted() -> None:
    assert on_ranks(2, with_made_up_clock) == [[48, 16]] * 2


@pytest.mark.parametrize("fits", [1, 2, 3, 37, 64, 100, 500])
def test_largest_batch_finds_the_limit(fits: int) -> None:
    tried = []

    def step(n: int) -> None:
        tried.append(n)
        if n > fits:
            raise torch.OutOfMemoryError

    assert yoke.torch.largest_batch(step, 100, device="cpu", margin_bytes=1024) == min(fits, 100)
    assert len(tried) <= 14


def test_largest_batch_does_not_hide_other_errors() -> None:
    def full(_n: int) -> None:
        raise torch.OutOfMemoryError

    with pytest.raises(yoke.CapacityError, match="not even one sample"):
        yoke.torch.largest_batch(full, 8, device="cpu", margin_bytes=0)
    with pytest.raises(ZeroDivisionError):
        yoke.torch.largest_batch(lambda n: n / 0, 8, device="cpu", margin_bytes=0)
