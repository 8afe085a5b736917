"""Loops that log, validate, skip and freeze, and ranks with no samples."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import (
    loss_of,
    make_data,
    make_ddp,
    make_model,
    on_ranks,
    run_step,
    weights_of,
    with_sync_norm,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: N817
from torch.utils.data import DataLoader

import yoke
from yoke.torch import Loader

DATA = make_data(49)  # The last batch has one sample.
CASES: dict[str, Callable[[int], None]] = {}


def case(function: Callable[[int], None]) -> Callable[[int], None]:
    CASES[function.__name__] = function
    return function


def uneven(model: nn.Module, limit: int | None = 3, **options: object) -> Loader:
    return Loader(model, DATA, 16, limit, shares=[7, 1], shuffle=False, **options)


def optimizer_of(*models: nn.Module) -> torch.optim.Optimizer:
    """It moves the weights even if the gradients are zeros."""
    parameters = [p for model in models for p in model.parameters()]
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def train_alone(model: nn.Module, without: int = -1, loss: Callable = loss_of) -> nn.Module:
    optimizer = optimizer_of(model)
    for number, batch in enumerate(DataLoader(DATA, 16)):
        if number != without:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return model


def train(model: nn.Module, loader: Loader, loss: Callable = loss_of) -> None:
    optimizer = optimizer_of(model)
    for step in loader:
        optimizer.zero_grad()
        for batch, weight in step:
            (loss(model, batch) * weight).backward()
        optimizer.step()


def expect_same(model: nn.Module, alone: nn.Module) -> None:
    assert weights_of(model) == pytest.approx(weights_of(alone), rel=0, abs=1e-12)


@case
def a_second_model_and_a_collective_in_each_pass(_rank: int) -> None:
    ddp, second = make_ddp(), make_ddp()
    optimizer = optimizer_of(ddp, second)
    for step in uneven(ddp):
        optimizer.zero_grad()
        for batch, weight in step:
            loss = loss_of(ddp, batch) * weight
            dist.all_reduce(loss.detach().clone())
            loss.backward()
            (loss_of(second, batch) * weight).backward()
        optimizer.step()
    for model in (ddp, second):
        expect_same(model, train_alone(make_model()))


@case
def two_passes_a_batch_under_a_grad_scaler(_rank: int) -> None:
    ddp, scaler = make_ddp(), torch.amp.GradScaler("cpu")
    optimizer = optimizer_of(ddp)
    for step in uneven(ddp):
        optimizer.zero_grad()
        for batch, weight in step:
            for _ in range(2):
                scaler.scale(loss_of(ddp, batch) * weight / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    expect_same(ddp, train_alone(make_model()))


def sparse_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(49, 3, sparse=True), nn.Linear(3, 3)).double()


@case
def a_sparse_embedding(rank: int) -> None:
    ddp, alone = DDP(sparse_model()), sparse_model()
    optimizer = torch.optim.SGD([*ddp.parameters(), *alone.parameters()], lr=0.1)
    for number, (step, whole) in enumerate(zip(uneven(ddp), DataLoader(DATA, 16), strict=True)):
        optimizer.zero_grad()
        for batch, weight in step:
            loss = loss_of(ddp, batch[::-1]) * weight
            if not rank == number == 1:
                loss.backward()
        if number != 1:
            loss_of(alone, whole[::-1]).backward()
        optimizer.step()
    expect_same(ddp, alone)


@case
def a_repeat_whose_gradient_is_nan(_rank: int) -> None:
    ddp = make_ddp()
    for step in uneven(ddp):
        ddp.zero_grad()
        for batch, weight in step:
            (loss_of(ddp, batch) * (1 if weight else math.nan) * weight).backward()
    alone = make_model()
    loss_of(alone, DATA[48:]).backward()
    torch.testing.assert_close(ddp.module[0].weight.grad, alone[0].weight.grad)


@case
def a_backward_pass_only_for_weights_above_0(_rank: int) -> None:
    ddp = make_ddp()
    optimizer = optimizer_of(ddp)
    for step in uneven(ddp):
        optimizer.zero_grad()
        for batch, weight in step:
            if weight > 0:
                (loss_of(ddp, batch) * weight).backward()
        optimizer.step()
    expect_same(ddp, train_alone(make_model()))


@case
def micro_batches_with_no_tokens_are_not_run(_rank: int) -> None:
    def mask(batch: list[torch.Tensor]) -> torch.Tensor:
        return batch[2] % 16 % 14 < 2

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        assert mask(batch).any()
        return (model(batch[0]).square().sum(1) * mask(batch)).sum() / mask(batch).sum()

    ddp = make_ddp()
    train(ddp, uneven(ddp, tokens=lambda batch: mask(batch).sum()), loss)
    expect_same(ddp, train_alone(make_model(), loss=loss))


@case
def repeats_leave_batch_norms_statistics_alone(rank: int) -> None:
    ddp = DDP(make_model(nn.BatchNorm1d(8, momentum=None)), broadcast_buffers=False)
    alone = make_model(nn.BatchNorm1d(8, momentum=None))
    for step in uneven(ddp, 4, drop_last=True):
        assert step.sizes == [[3, 4, 3, 4], [2, 0, 0, 0]][rank]
        for samples in run_step(ddp, step):
            alone(DATA[samples][0])
    torch.testing.assert_close(ddp.module.state_dict(), alone.state_dict(), rtol=0, atol=1e-12)


class Centre(nn.SyncBatchNorm):
    """Subtracts the mean over all ranks. The real layer runs only on a GPU."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        from torch.distributed.nn.functional import all_reduce

        sums = all_reduce(torch.cat([x.sum(0), x.new_tensor([len(x)])]))
        return x - sums[:-1] / sums[-1]


@case
def repeats_stay_out_of_sync_batch_norms_statistics(_rank: int) -> None:
    ddp, alone = make_ddp(), make_model()
    ddp.module.insert(1, Centre(8, affine=False))
    alone[0].register_forward_hook(lambda _, __, x: x - x.mean(0))
    train(ddp, Loader(ddp, DATA, 16, shares=[1, 0], shuffle=False))
    expect_same(ddp, train_alone(alone))


@case
def validation_counts_every_sample_once(_rank: int) -> None:
    ddp = make_ddp(nn.BatchNorm1d(8))
    validation = uneven(ddp)
    for step in uneven(ddp, drop_last=True):
        run_step(ddp.train(), step)
        gradient, counts = ddp.module[0].weight.grad.clone(), torch.zeros(len(DATA))
        ddp.eval()
        with torch.no_grad():
            for each in validation:
                for batch, weight in each:
                    ddp(batch[0])
                    counts[batch[2]] += weight > 0
                assert not each.skipped
        dist.all_reduce(counts)
        assert counts.tolist() == [1] * len(DATA)
        assert torch.equal(ddp.module[0].weight.grad, gradient)


@case
def the_mean_loss_is_that_of_the_whole_batch(rank: int) -> None:
    ddp, alone = make_ddp(), make_model()
    for step, whole in zip(uneven(ddp), DataLoader(DATA, 16), strict=True):
        for batch, weight in step:
            loss = loss_of(ddp, batch)
            step.record(loss if weight else math.nan)
            step.record(batch[2].double().mean(), "index")
            (loss * weight).backward()
        assert step.mean() == pytest.approx(loss_of(alone, whole).item(), abs=1e-12)
        assert step.mean("index") == pytest.approx(whole[2].double().mean().item())
    with pytest.raises(yoke.Error, match="rank 0 called step.mean"):
        for step in uneven(ddp):
            run_step(ddp, step)
            if rank == 0:
                step.mean()


def with_buffers(**options: bool) -> DDP:
    model = make_model()
    model.register_buffer("unused", torch.zeros(1))  # It adds a broadcast to the forward pass.
    return DDP(model, **options)


MODELS = {
    "plain": with_buffers,
    "find_unused_parameters": partial(with_buffers, find_unused_parameters=True),
    "gradient_as_bucket_view": partial(with_buffers, gradient_as_bucket_view=True),
    "static_graph": partial(with_buffers, static_graph=True),
    "SyncBatchNorm": with_sync_norm,
}


def skipping(rank: int, model: str, how: str, who: list[int], at: int, in_pass: int) -> None:
    ddp, scaler = MODELS[model](), torch.amp.GradScaler("cpu")
    optimizer, skipped = optimizer_of(ddp), []
    scaler.scale(torch.zeros(()))
    shares = [1] * dist.get_world_size()
    for number, step in enumerate(Loader(ddp, DATA, 16, 4, shares=shares, shuffle=False)):
        mine = how if rank in who and number == at else ""
        if mine == "the step":
            continue
        optimizer.zero_grad(set_to_none=False)
        for index, (batch, weight) in enumerate(step):
            now = mine if index == in_pass else ""
            if now == "the forward pass":
                continue
            if now == "the rest":
                break
            loss = loss_of(ddp, batch) * weight
            if now != "the backward pass":
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped += [number] * step.skipped
    assert skipped == [at] * (how != "the step" or rank not in who)
    expect_same(ddp, train_alone(make_model(), without=at))


def all_skips(rank: int, model: str, how: str) -> None:
    for who in ([1], [0, 1]):
        for at, in_pass in ((0, 1), (1, 0), (1, 1)):  # DDP rebuilds its buckets in step 1.
            if len(who) == 1 or how == "the backward pass":
                skipping(rank, model, how, who, at, in_pass)


for name in MODELS:
    CASES[f"skipping the backward pass, {name}"] = partial(
        all_skips, model=name, how="the backward pass"
    )
for part in ("the forward pass", "the rest", "the step"):
    CASES[f"skipping {part}"] = partial(all_skips, model="plain", how=part)


@case
def a_skip_with_the_optimizer_inside_the_loop(rank: int) -> None:
    for always_updates in (False, True):
        ddp = make_ddp()
        optimizer = optimizer_of(ddp)
        for number, step in enumerate(uneven(ddp, None)):
            for batch, weight in step:
                optimizer.zero_grad(set_to_none=False)
                loss, is_finite = loss_of(ddp, batch), not rank == number == 1
                if is_finite:
                    (loss * weight).backward()
                if is_finite or always_updates:
                    optimizer.step()
        expect_same(ddp, train_alone(make_model(), without=1))


@case
def a_skip_inside_an_optimizers_closure(rank: int) -> None:
    def closure(step: yoke.torch.Step, skips: bool) -> None:
        optimizer.zero_grad()
        for batch, weight in step:
            if not skips:
                (loss_of(ddp, batch) * weight).backward()

    ddp = make_ddp()
    optimizer = optimizer_of(ddp)
    for number, step in enumerate(uneven(ddp)):
        optimizer.step(partial(closure, step, rank == number == 1))
    expect_same(ddp, train_alone(make_model(), without=1))


@case
def an_update_on_only_the_ranks_with_samples_is_an_error(_rank: int) -> None:
    ddp = make_ddp()
    optimizer = optimizer_of(ddp)
    with pytest.raises(yoke.Error, match="drift apart"):
        for step in uneven(ddp, None):
            for batch, weight in step:
                if weight > 0:
                    (loss_of(ddp, batch) * weight).backward()
                    optimizer.step()


@case
def a_backward_pass_after_the_loop_is_an_error(_rank: int) -> None:
    ddp = make_ddp()
    with pytest.raises(yoke.Error, match="inside the loop"):
        for step in uneven(ddp):
            sum(loss_of(ddp, batch) * weight for batch, weight in step).backward()


@case
def a_look_at_one_batch(rank: int) -> None:
    for make in MODELS.values():
        ddp = make()
        loader = uneven(ddp)
        batch, _ = next(iter(next(iter(loader))))
        assert batch[2][0] == (0, 14)[rank]
        for step in loader:
            for batch, _ in step:
                ddp(batch[0])
                break
            break
        train(ddp, loader)
        expect_same(ddp, train_alone(make_model()))


@case
def a_layer_is_frozen_after_an_epoch(_rank: int) -> None:
    ddp, alone = DDP(make_model(), find_unused_parameters=True), make_model()
    loader = uneven(ddp)
    for is_trained in (True, False, True):
        ddp.module[0].requires_grad_(is_trained)
        alone[0].requires_grad_(is_trained)
        train(ddp, loader)
        expect_same(ddp, train_alone(alone))


@case
def a_static_graph_with_a_limit(_rank: int) -> None:
    for views in (False, True):
        ddp = DDP(make_model(), static_graph=True, gradient_as_bucket_view=views)
        train(ddp, uneven(ddp))
        expect_same(ddp, train_alone(make_model()))


@case
def shares_follow_memory(rank: int) -> None:
    with pytest.MonkeyPatch.context() as patch:
        for memories, expected in ((None, [8, 8]), ((24 << 30, 8 << 30), [12, 4])):
            if memories:
                patch.setattr(yoke.torch._loader, "describe", lambda _, m=memories: ("", m[rank]))
            loader = Loader(make_ddp(), DATA, 16, policy=yoke.MemoryWeighted())
            assert next(iter(loader)).shares == expected


def run_cases(rank: int) -> None:
    """A failure leaves the ranks out of step, so no case runs after it."""
    warnings.filterwarnings("ignore", "yoke: every rank skips")
    for name, function in CASES.items():
        try:
            function(rank)
        except (Exception, pytest.fail.Exception) as problem:
            raise AssertionError(f"{name}: {problem!r}") from problem


def test_each_loop_gives_the_outcome_of_one_process() -> None:
    on_ranks(2, run_cases)


def skips_of_two_ranks(rank: int) -> None:
    warnings.filterwarnings("ignore", "yoke: every rank skips")
    for how in ("the backward pass", "the forward pass", "the rest", "the step"):
        skipping(rank, "plain", ("", how, "the rest")[rank], [1, 2], 1, rank % 2)


def test_ranks_may_leave_a_step_in_different_ways() -> None:
    on_ranks(3, skips_of_two_ranks)


def test_a_skip_warns() -> None:
    model = make_model()
    with pytest.warns(UserWarning, match="rank 0 left out a backward pass"):
        for step in Loader(model, DATA, 49, 25):
            for batch, _ in step:
                loss_of(model, batch).backward()
                break
    assert step.skipped and model[0].weight.grad is None
