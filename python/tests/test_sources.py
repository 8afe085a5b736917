"""Samplers, streams, bare models, late binding, and the life of a Loader."""

import json
import multiprocessing
import os
from collections.abc import Iterator

import pytest
import torch
from ranks import loss_of, make_data, make_ddp, make_model, on_ranks, run_step, weights_of
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import yoke
from yoke.torch import Loader

DATA = make_data(37)


def samples_in(model: torch.nn.Module, loader: Loader, steps: int = -1) -> list[list[int]]:
    """Returns each step's samples, over all ranks."""
    seen = []
    for step in loader:
        parts = [sum(run_step(model, step), [])] * len(step.shares)
        if len(parts) > 1:
            torch.distributed.all_gather_object(parts, parts[0])
        seen.append(sum(parts, []))
        if len(seen) == steps:
            break
    return seen


def test_a_bare_model_trains_without_a_process_group() -> None:
    model, alone = make_model(), make_model()
    optimizer = torch.optim.SGD([*model.parameters(), *alone.parameters()], lr=0.1)
    loader = Loader(model, DATA, 16, 5, shuffle=False)
    for step, batch in zip(loader, DataLoader(DATA, 16), strict=True):
        optimizer.zero_grad()
        run_step(model, step)
        loss_of(alone, batch).backward()
        optimizer.step()
    assert weights_of(model) == pytest.approx(weights_of(alone), rel=0, abs=1e-12)


def test_a_loader_binds_late() -> None:
    model, loader = make_model(), Loader(None, DATA, 16, shuffle=False)
    loader.load_state_dict(loader.state_dict() | {"step": 4})
    assert (len(loader), loader.epoch) == (3, 1)
    with pytest.raises(yoke.Error, match="bind"):
        iter(loader)
    loader.bind(model)
    assert samples_in(model, loader) == [[*range(16, 32)], [*range(32, 37)]]
    loader.close()
    with pytest.raises(yoke.Error, match="closed"):
        iter(loader)


def test_set_epoch_starts_afresh() -> None:
    model = make_model()
    loader, whole = Loader(model, DATA, 10), Loader(model, DATA, 10)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert samples_in(model, loader, 3) == samples_in(model, whole)[:3]


def test_a_part_of_an_order_is_refused() -> None:
    with pytest.raises(yoke.InvalidArgument, match="whole order"):
        Loader(None, DATA, 8, sampler=DistributedSampler(DATA, 2, 0))


def with_samplers(rank: int) -> None:
    ddp = make_ddp()
    with pytest.raises(yoke.InvalidArgument, match="on several ranks"):
        Loader(ddp.module, DATA, 8)
    for sampler in (RandomSampler(DATA), WeightedRandomSampler(range(37), 21)):
        torch.manual_seed(0)
        stock = DataLoader(DATA, 8, sampler=sampler)
        expected = [batch[2].tolist() for _ in range(2) for batch in stock]
        torch.manual_seed(rank)
        loader = Loader(ddp, DATA, 8, 2, sampler=sampler, shares=[3, 1])
        seen = samples_in(ddp, loader) + samples_in(ddp, loader, 1)
        resumed = Loader(None, DATA, 8, sampler=sampler)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        resumed.bind(ddp)
        assert seen + samples_in(ddp, resumed) == expected


def test_a_sampler_gives_rank_0s_order_also_after_a_resume() -> None:
    on_ranks(2, with_samplers)


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[tuple]:
        worker = get_worker_info()
        own = range(worker.id, 33, worker.num_workers) if worker else range(33)
        return (DATA[index + self.epoch] for index in own)


class SizedStream(Stream):
    def __len__(self) -> int:
        return 33


class BrokenStream(Stream):
    def __iter__(self) -> Iterator[tuple]:
        yield from super().__iter__()
        raise OSError("the file is damaged")


class SplitStream(Stream):
    def __iter__(self) -> Iterator[tuple]:
        return (DATA[index] for index in range(torch.distributed.get_rank(), 33, 2))


class RandomStream(Stream):
    def __iter__(self) -> Iterator[tuple]:
        torch.rand(torch.distributed.get_rank() + 1)
        return (DATA[index] for index in torch.randperm(33))


def with_split_streams(rank: int) -> None:
    ddp = make_ddp()
    for workers in (0, 1):
        with pytest.raises(yoke.InvalidArgument, match="gives each rank other samples"):
            samples_in(ddp, Loader(ddp, SplitStream(), 16, num_workers=workers))
    assert sorted(sum(samples_in(ddp, Loader(ddp, RandomStream(), 16)), [])) == [*range(33)]


def test_a_stream_that_is_split_by_rank_is_refused() -> None:
    on_ranks(2, with_split_streams)


def with_streams(rank: int) -> None:
    ddp, alone = make_ddp(), make_model()
    expected = [[*range(33)][i : i + 16] for i in (0, 16, 32)]
    for make in (Stream, SizedStream):
        loader = Loader(ddp, make(), 16, 5, shares=[3, 1])
        assert samples_in(ddp, loader, 1) == expected[:1]
        loss_of(alone, DATA[:16]).backward()
        for own, theirs in zip(ddp.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(own.grad, theirs.grad, rtol=0, atol=1e-12)
        alone.zero_grad()
        assert samples_in(ddp, loader) == expected[1:]
        assert samples_in(ddp, loader, 1) == [[*range(1, 17)]]
        resumed = Loader(ddp, make(), 16)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert samples_in(ddp, resumed) == [[*range(17, 33)], [33]]
        assert (resumed.epoch, resumed.state_dict()["step"]) == (2, 6)
    assert samples_in(ddp, Loader(ddp, Stream(), 16, drop_last=True)) == expected[:2]
    assert sorted(sum(samples_in(ddp, Loader(ddp, Stream(), 8, num_workers=2)), [])) == [*range(33)]
    with pytest.raises((OSError, yoke.Error)[rank], match=("damaged", "rank 0 left")[rank]):
        samples_in(ddp, Loader(ddp, BrokenStream(), 8))


def test_a_stream_gives_every_sample_once() -> None:
    on_ranks(2, with_streams)


def resources_by_epoch(_rank: int, closes: bool) -> list[tuple[int, int]]:
    ddp, kept, counts = make_ddp(), [], []
    for _ in range(5):
        loader = Loader(ddp, DATA, 16)
        samples_in(ddp, loader, 2)
        if closes:
            loader.close()
            kept.append(loader)
        del loader
        torch.distributed.barrier()
        counts.append(tuple(len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")))
    return counts


@pytest.mark.parametrize("closes", [True, False])
def test_a_loader_in_each_epoch_leaks_nothing(closes: bool) -> None:
    for counts in on_ranks(2, resources_by_epoch, closes):
        for series in zip(*counts, strict=True):  # An ended thread may be listed for a moment.
            assert min(series[-2:]) <= series[0], counts


def workers_after_close(_rank: int) -> list[int]:
    ddp, counts = make_ddp(), []
    for dataset in (DATA, Stream()):
        loader = Loader(ddp, dataset, 16, num_workers=1, persistent_workers=True)
        samples_in(ddp, loader, 1)
        counts.append(len(multiprocessing.active_children()))
        loader.close()
        counts.append(len(multiprocessing.active_children()))
    return counts


def test_close_ends_persistent_workers() -> None:
    assert on_ranks(1, workers_after_close) == [[1, 0, 1, 0]]


def without_a_route(_rank: int) -> None:
    ddp = make_ddp()

    def refuse(*_: object) -> None:
        raise RuntimeError("Gloo connectFullMesh failed")

    torch.distributed.ProcessGroupGloo = refuse
    with pytest.raises(yoke.Error, match="GLOO_SOCKET_IFNAME.*connectFullMesh"):
        Loader(ddp, DATA, 8)


def test_a_group_that_cannot_connect_names_the_remedy() -> None:
    on_ranks(2, without_a_route)
