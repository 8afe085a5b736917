"""The probe and the default limit. A GPU's memory is modelled."""

import copy
import random
from collections.abc import Callable

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import loss_of, make_data, make_ddp, make_model, on_ranks, run_step, with_sync_norm
from torch import nn

import yoke
from yoke.torch import _loader, _probe
from yoke.torch._memory import MemoryGauge

GPU = torch.device("cuda", 0)


def probe(step: Callable[[int], object], most: int = 100) -> int:
    return yoke.torch.largest_batch(step, most, device="cpu", margin_bytes=1024)


def failing_above(fits: int, problem: Exception) -> Callable[[int], None]:
    def step(n: int) -> None:
        if n > fits:
            raise copy.copy(problem)

    return step


@pytest.fixture
def without_collection(monkeypatch: pytest.MonkeyPatch) -> None:
    """Collecting garbage after each trial is slow, and these trials leave none."""
    monkeypatch.setattr(_probe.gc, "collect", lambda: 0)
    monkeypatch.setattr(_probe, "training_objects", list, raising=False)


@pytest.mark.usefixtures("without_collection")
@pytest.mark.parametrize("fits", [1, 2, 3, 37, 64, 100, 500])
def test_the_probe_finds_the_limit(fits: int) -> None:
    tried, step = [], failing_above(fits, torch.OutOfMemoryError())
    assert probe(lambda n: (tried.append(n), step(n))) == min(fits, 100)
    assert len(tried) <= 14


@pytest.mark.usefixtures("without_collection")
@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "FIND was unable to find an engine to execute this computation",
    ],
)
def test_a_librarys_shortage_counts_as_not_fitting(message: str) -> None:
    assert probe(failing_above(37, RuntimeError(message))) == 37


@pytest.mark.usefixtures("without_collection")
def test_the_probe_does_not_hide_other_errors() -> None:
    with pytest.raises(yoke.CapacityError, match="not even one sample"):
        probe(failing_above(0, torch.OutOfMemoryError()))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        probe(failing_above(37, RuntimeError("CUDA error: an illegal memory access")))
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_NOT_INITIALIZED"):
        probe(failing_above(0, RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")))


class Card:
    """1000 bytes, of which other programs hold 200. Its driver spills, and so never fails."""

    def __init__(self, patch: Callable, held: int = 100, fraction: float = 1) -> None:
        self.held, self.peak, self.fraction = held, held, fraction
        for name, function in {
            "mem_get_info": lambda _: (800 - self.held, 1000),
            "memory_reserved": lambda _: self.held,
            "memory_allocated": lambda _: self.held,
            "max_memory_allocated": lambda _: self.peak,
            "get_per_process_memory_fraction": lambda _: self.fraction,
            "set_per_process_memory_fraction": lambda value, _: setattr(self, "fraction", value),
        }.items():
            patch(torch.cuda, name, function)

    def allocate(self, size: int) -> None:
        if self.fraction < 1 and self.held + size > 1000 * self.fraction:
            raise torch.OutOfMemoryError
        self.peak = max(self.peak, self.held + size)


@pytest.mark.usefixtures("without_collection")
@pytest.mark.parametrize(("fraction", "fits"), [(1, 70), (0.5, 40)])
def test_spilling_into_host_memory_counts_as_not_fitting(
    monkeypatch: pytest.MonkeyPatch, fraction: float, fits: int
) -> None:
    card = Card(monkeypatch.setattr, fraction=fraction)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: type("Tensor", (), {"device": GPU}))
    assert yoke.torch.largest_batch(lambda n: card.allocate(10 * n), 500, margin_bytes=0) == fits
    assert card.fraction == fraction


class Pretrained(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = make_model(nn.BatchNorm1d(8), nn.Dropout())
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.calls, self.history = 0, []

    def loss(self, n: int) -> torch.Tensor:
        self.calls += 1
        self.history.append(n)
        self.replaced = self.replaced + random.random() + np.random.rand()
        return loss_of(self.layers, make_data(n).tensors) * self.scale


@pytest.mark.parametrize("problem", [torch.OutOfMemoryError(), KeyError()])
def test_the_probe_leaves_everything_as_it_was(problem: Exception) -> None:
    def run(with_probe: bool) -> tuple:
        model = Pretrained()
        random.seed(0)
        np.random.seed(0)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(n: int) -> None:
            model.train()
            model.loss(n).backward()
            optimizer.step()
            scheduler.step()
            failing_above(3, problem)(n)

        step(3)
        model.eval()
        if with_probe and isinstance(problem, KeyError):
            with pytest.raises(KeyError):
                probe(step, 4)
        elif with_probe:
            assert probe(step, 4) == 3
        assert not model.training
        step(3)
        return model.calls, model.history, [v.tolist() for v in model.state_dict().values()]

    assert run(with_probe=True) == run(with_probe=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_the_probe_leaves_lazy_and_scripted_modules_unused() -> None:
    model = nn.Sequential(nn.LazyBatchNorm1d(), torch.jit.script(nn.BatchNorm1d(4)))
    assert probe(lambda n: model(torch.rand(n, 4)).sum().backward(), 2) == 2
    assert [norm.running_var.tolist() for norm in model] == [[1] * 4] * 2
    assert all(parameter.grad is None for parameter in model.parameters())


def margins(_rank: int) -> list[int]:
    """Returns the copies of the parameters that the default margin has room for, in four cases."""
    model, empty, asked = make_model(), torch.empty, [0]
    size, found = sum(p.nbytes for p in model.parameters()), []
    torch.empty = lambda *n, **options: asked.append(n[0]) or empty(*n, **options)

    def note(room: int) -> None:
        def step(_n: int) -> None:
            if asked[-1] > (256 << 20) + room * size:
                raise torch.OutOfMemoryError

        yoke.torch.largest_batch(step, 1, device="cpu")
        found.append((asked[-1] - (256 << 20)) / size)

    note(room=9)
    note(room=1)
    ddp = nn.parallel.DistributedDataParallel(model)
    note(room=9)
    optimizer = torch.optim.Adam(ddp.parameters())
    loss_of(ddp, make_data(2).tensors).backward()
    optimizer.step()
    note(room=9)
    return found


def test_the_default_margin_holds_what_training_will_add() -> None:
    assert on_ranks(1, margins) == [[3, 1, 2, 0]]


def probe_after_wrapping(rank: int) -> tuple[int, list[float]]:
    ddp = with_sync_norm()
    ddp.module[1].double()
    with pytest.raises(yoke.InvalidArgument, match="made a collective call"):
        probe(lambda _: dist.barrier())

    def step(n: int) -> None:
        failing_above((2, 4)[rank], torch.OutOfMemoryError())(n)
        loss_of(ddp, make_data(n).tensors).backward()

    limit = probe(step, 4)
    for each in yoke.torch.Loader(ddp, make_data(16), 8, limit):
        run_step(ddp, each)
    return limit, ddp.module[0].weight.grad.tolist()


def test_the_probe_makes_no_collective_call() -> None:
    first, second = on_ranks(2, probe_after_wrapping)
    assert (first[0], second[0]) == (2, 4)
    assert first[1] == second[1]


class ThreeToOne:
    def weights(self, _devices: list, _work: yoke.Workload) -> list[float]:
        return [3, 1]


def micro_batches_on_cards(_rank: int) -> list[list[int]]:
    _loader.MemoryGauge = lambda _: MemoryGauge(GPU)
    runs = []
    for sample_bytes in (10, 20):  # 48 samples fit in the first case, and not in the second.
        card, ddp = Card(setattr), make_ddp()
        ddp.module.register_forward_hook(
            lambda _, inputs, __, c=card, size=sample_bytes: c.allocate(size * len(inputs[0]))
        )
        loader = yoke.torch.Loader(ddp, make_data(320), 64, policy=ThreeToOne())
        runs.append([len(run_step(ddp, step)[0]) for step in loader])
    return runs


def test_the_default_limit_grows_only_as_far_as_memory_allows() -> None:
    assert on_ranks(2, micro_batches_on_cards)[0] == [[24, 24, 48, 48, 48], [24] * 5]
