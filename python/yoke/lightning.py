"""Uneven batches for Lightning: `lightning.Trainer(strategy=yoke.lightning.Strategy())`.

Lightning has no public hook for several passes in one batch, or for the weight of a logged value.
`Strategy.setup_environment` installs all that depends on its private parts.
"""

# ruff: noqa: ANN401 (Batches and outputs may be of any type.)

import copy
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.loops.optimization.automatic import (
    Closure,
    ClosureResult,
    _AutomaticOptimization,
)
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities import apply_to_collection
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    default_collate,
)
from torchmetrics import Metric

from .errors import Error, InvalidArgument
from .torch import Loader, Report, Step

__all__ = ["Strategy"]

_STEP_HOOKS = {
    "fit": ["training_step", "validation_step"],
    "validate": ["validation_step"],
    "test": ["test_step"],
}
_DATALOADER_OPTIONS = (
    "collate_fn generator multiprocessing_context num_workers persistent_workers pin_memory "
    "prefetch_factor timeout worker_init_fn"
).split()
_ORDER = "yoke_epoch_order"  # The key of the unfinished epoch's order in a checkpoint.


def _unsupported(what: str, remedy: str = "") -> InvalidArgument:
    stock = f'{remedy}, or use strategy="ddp"' if remedy else 'Use strategy="ddp"'
    return InvalidArgument(f"yoke: the Lightning Strategy does not support {what}. {stock}.")


class Strategy(DDPStrategy):
    """A DDPStrategy that gives each rank a share of each batch, by its speed.

    The global batch is the DataLoader's `batch_size` times the number of ranks, in the order of its
    sampler. Training, validation and testing are shared out so, and prediction is Lightning's own.

    Args:
        shares: Fixed proportions, one for each rank, in place of measured speeds.
        limit: The most samples that this rank takes at a time. More run as micro-batches.
        options: For DDPStrategy, such as `find_unused_parameters`.
    """

    def __init__(
        self, shares: Sequence[float] | None = None, limit: int | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._shares, self._limit = shares, limit
        self._loaders: list[_Batches] = []
        self._share: _Share | None = None
        self._training: Loader | None = None
        self._saved_order: dict[str, Any] = {}
        self._has_whole_data = True
        self._wrapper: Any = None
        self._undo = ExitStack()

    def report(self) -> Report:
        """Returns what each rank did in training and why. Any rank may call it alone."""
        if self._training is None:
            raise Error("yoke: there is no report until trainer.fit has begun.")
        return self._training.report()

    def setup_environment(self) -> None:
        super().setup_environment()
        module = self.lightning_module
        trainer = module.trainer
        if trainer.state.fn not in _STEP_HOOKS:
            return
        _check_module(module, trainer.state.fn)
        connector, training = trainer._accelerator_connector, trainer.fit_loop.epoch_loop
        self._has_whole_data = connector.use_distributed_sampler
        self._undo.callback(setattr, connector, "use_distributed_sampler", self._has_whole_data)
        connector.use_distributed_sampler = False
        progress = training.automatic_optimization.optim_progress
        training.automatic_optimization = _Optimization(trainer)
        training.automatic_optimization.optim_progress = progress
        for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop):
            loop._results = _Results(self, training=loop is training)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self._wrapper = self.model
        if trainer.state.fn in ("validate", "test"):
            # Only `fit` wraps the module in DDP, which a Loader needs for its ranks and its device.
            stand_in = torch.nn.ParameterList([torch.zeros(1, device=self.root_device)])
            self._wrapper = DistributedDataParallel(stand_in)

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        if trainer.predicting:
            return dataloader
        order = _order_of(dataloader, self._has_whole_data)
        if len(dataloader) == 0:
            return dataloader
        for old in [b for b in self._loaders if b.is_training == trainer.training and b.is_bound]:
            old.loader.close()  # Lightning is reloading its data.
            self._loaders.remove(old)
        shares, is_plain = self._shares, dataloader.collate_fn is default_collate
        if shares is None and self._limit is None and not (trainer.training or is_plain):
            shares = [1] * self.world_size  # One pass each, so that hooks see every sample.
        loader = Loader(
            None,
            dataloader.dataset,
            dataloader.batch_sampler.batch_size * self.world_size,
            self._limit,
            sampler=order,
            shares=shares,
            drop_last=dataloader.batch_sampler.drop_last,
            **{name: getattr(dataloader, name) for name in _DATALOADER_OPTIONS},
        )
        if trainer.training:
            self._training = loader
        self._loaders.append(_Batches(self, dataloader, loader, trainer.training))
        return self._loaders[-1]

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        """Lightning has prepared the first micro-batch. This does the same for the others."""
        move, share = super().batch_to_device, self._share
        if share is None or share.is_on_device:
            return move(batch, device, dataloader_idx)
        parts = [move(batch, device, dataloader_idx)]
        for part in share.parts[1:]:
            part = self.precision_plugin.convert_input(part)
            part = self.lightning_module._on_before_batch_transfer(part, dataloader_idx)
            parts.append(move(part, device, dataloader_idx))
        return share.on_device(parts)

    def validation_step(self, *args: Any) -> Any:
        return self._evaluate(super().validation_step, *args)

    def test_step(self, *args: Any) -> Any:
        return self._evaluate(super().test_step, *args)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loops" in checkpoint and self._training is not None:
            state = self._training.state_dict()
            kept = ("epoch", "samples", "order", "epoch_seed")
            checkpoint = checkpoint | {_ORDER: {key: state[key] for key in kept}}
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._saved_order = checkpoint.get(_ORDER, {})

    def on_exception(self, exception: BaseException) -> None:
        self._loaders = []  # Closing one waits for the other ranks, which may wait for this one.
        super().on_exception(exception)

    def teardown(self) -> None:
        self._undo.close()
        for batches in self._loaders:
            batches.loader.close()
        self._loaders, self._share, self._wrapper = [], None, None
        super().teardown()

    def _evaluate(self, step: Callable[..., Any], _batch: Any, *args: Any) -> Any:
        share = self._current()
        return share.joined_outputs(self._run_passes(lambda part, _: step(part, *args)))

    def _current(self) -> "_Share":
        assert self._share is not None
        return self._share

    def _run_passes(self, run: Callable[[Any, float], Any]) -> list[Any]:
        """Calls `run(micro_batch, weight)` for each pass, and returns the results."""
        module, share = self.lightning_module, self._current()
        results, outputs = module.trainer._results, []
        for (_, weight), part, size in zip(
            share.step, share.micro_batches(), share.sizes, strict=True
        ):
            with results.holding(size), nullcontext() if size else _metrics_kept(module):
                outputs.append(run(part, weight))
        results.flush()
        return outputs


def _check_module(module: Any, stage: str) -> None:
    if stage == "fit" and not module.automatic_optimization:
        raise _unsupported("manual optimization, since it cannot weight your backward passes")
    for hook in _STEP_HOOKS[stage]:
        if is_param_in_hook_signature(getattr(module, hook), "dataloader_iter", explicit=True):
            raise _unsupported(f"a {hook} that takes dataloader_iter", "Let it take a batch")


def _order_of(dataloader: Any, has_whole_data: bool) -> Any:
    """Returns a sampler of the whole epoch, for all ranks."""
    if type(dataloader).__iter__ is not DataLoader.__iter__:
        raise _unsupported(f"a {type(dataloader).__name__} as data", "Give a plain DataLoader")
    if isinstance(dataloader.dataset, IterableDataset):
        raise _unsupported(
            "an IterableDataset, which may divide itself among the ranks",
            "Give a data set that is read by index",
        )
    if type(dataloader.batch_sampler) is not BatchSampler:
        raise _unsupported(
            "a custom batch sampler or batch_size=None", "Give a sampler and a batch_size"
        )
    sampler: Any = dataloader.batch_sampler.sampler
    if type(sampler) is DistributedSampler:
        return DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    if isinstance(sampler, DistributedSampler) or not has_whole_data:
        raise _unsupported(
            "data that the program divides among the ranks",
            "Give every rank the whole data and sampler, with use_distributed_sampler=True",
        )
    return sampler


class _Batches:
    """Takes a DataLoader's place. It starts at the epoch and the batch that the Trainer is at."""

    def __init__(self, strategy: Strategy, source: Any, loader: Loader, is_training: bool) -> None:
        self.loader, self.is_training, self.is_bound = loader, is_training, False
        self._strategy, self._source = strategy, source

    def __getattr__(self, name: str) -> Any:
        """Lets hooks read such attributes as `trainer.train_dataloader.dataset`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        strategy = self._strategy
        trainer = strategy.lightning_module.trainer
        several = _unsupported("a batch from several data loaders", "Join their data sets into one")
        if self.is_training and trainer.train_dataloader is not self:
            raise several
        if not self.is_bound:
            self.loader.bind(strategy._wrapper)
            self.is_bound = True
        self.loader.set_epoch(trainer.current_epoch)
        if self.is_training:
            done = trainer.fit_loop.batch_idx + 1
            if done >= len(self):
                return
            if done:
                self._start_after(done)
        for step in self.loader:
            if strategy._share is not None and not strategy._share.is_on_device:
                raise several
            strategy._share = _Share(step, self.batch_sampler.batch_size)
            yield strategy._share.parts[0]

    def _start_after(self, done: int) -> None:
        """A resume inside an epoch goes on in that epoch's order, after the batches it had done."""
        state, saved = self.loader.state_dict(), self._strategy._saved_order
        if all(saved.get(key) == state[key] for key in ("epoch", "samples")):
            state |= saved
        self.loader.load_state_dict(state | {"step": state["step"] + done})


class _Share:
    """One rank's micro-batches in a step, and the one batch that Lightning's hooks see for them."""

    def __init__(self, step: Step, nominal_size: int) -> None:
        self.step, self.nominal_size, self.is_on_device = step, nominal_size, False
        self.parts = [micro_batch.batch for micro_batch in step._run.batches]
        self.sizes = step.sizes  # A repeat, which only keeps the ranks' passes alike, has size 0.
        self._is_joined = False

    def on_device(self, parts: list[Any]) -> Any:
        """Returns the micro-batches as one batch, or the first if their shapes do not allow it."""
        self.parts, self.is_on_device = parts, True
        if len(parts) > 1 and any(self.sizes):
            try:
                self.parts, self._is_joined = [_join(*self._real(parts), strict=True)], True
            except _NotJoinable:
                pass
        self._versions = _versions(self.parts[0])
        return self.parts[0]

    def micro_batches(self) -> list[Any]:
        """Returns a batch for each pass, with any change that a hook has made."""
        if self._is_joined:
            bounds = pairwise(accumulate(self.sizes, initial=0))
            repeat = slice(min(2, max(self.sizes)))  # BatchNorm refuses a single sample.
            rows = [slice(start, end) if start < end else repeat for start, end in bounds]
            return [_slice(self.parts[0], own, sum(self.sizes)) for own in rows]
        if any(self.sizes[1:]) and _versions(self.parts[0]) != self._versions:
            raise _unsupported(
                "a batch-start hook that changes a batch whose micro-batches differ in shape",
                "Make the change in on_after_batch_transfer",
            )
        return self.parts if any(self.sizes[1:]) else self.parts[:1] * len(self.sizes)

    def joined_outputs(self, outputs: list[Any]) -> Any:
        """Returns outputs that go with the batch that the hooks see."""
        return _join(*self._real(outputs), strict=False) if self._is_joined else outputs[0]

    def mean(self, values: list[torch.Tensor]) -> torch.Tensor:
        return _mean(*self._real(values)) if any(self.sizes) else values[0]

    def _real(self, values: list[Any]) -> tuple[list[Any], list[int]]:
        real = [value for value, size in zip(values, self.sizes, strict=True) if size]
        return real, [size for size in self.sizes if size]


class _NotJoinable(Exception):
    """The micro-batches are not rows of one batch, as when each is padded to its own length."""


def _join(parts: Sequence[Any], sizes: list[int], strict: bool) -> Any:
    """Concatenates samples. Unless strict, it averages scalars and keeps the first of the rest."""
    first = parts[0]
    is_rows = all(_has_rows(part, size) for part, size in zip(parts, sizes, strict=True))
    if all(type(part) is type(first) for part in parts):
        if isinstance(first, torch.Tensor):
            if is_rows and all(part.shape[1:] == first.shape[1:] for part in parts):
                return torch.cat([part.detach() for part in parts])
            if not strict and first.is_floating_point() and all(p.ndim == 0 for p in parts):
                return _mean([part.detach() for part in parts], sizes)
        elif is_rows:
            return type(first)(text for part in parts for text in part)
        elif isinstance(first, MutableMapping) and all({*p} == {*first} for p in parts):
            return _like(first, [_join([p[key] for p in parts], sizes, strict) for key in first])
        elif isinstance(first, list | tuple) and all(len(p) == len(first) for p in parts):
            return _like(first, [_join(same, sizes, strict) for same in zip(*parts, strict=True)])
    if strict and any(part is not None for part in parts):
        raise _NotJoinable
    return first


def _slice(batch: Any, rows: slice, total: int) -> Any:
    if _has_rows(batch, total):
        return batch[rows]
    if isinstance(batch, MutableMapping):
        return _like(batch, [_slice(value, rows, total) for value in batch.values()])
    if isinstance(batch, list | tuple):
        return _like(batch, [_slice(value, rows, total) for value in batch])
    return batch


def _has_rows(value: Any, size: int) -> bool:
    """Returns whether this is what default_collate makes of one field of `size` samples."""
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and value.ndim > 0 and len(value) == size
    is_texts = type(value) in (list, tuple) and all(isinstance(v, str | bytes) for v in value)
    return is_texts and len(value) == size


def _like(container: Any, values: list[Any]) -> Any:
    if isinstance(container, MutableMapping):
        result = copy.copy(container)
        result.update(zip(container, values, strict=True))
        return result
    return container._make(values) if hasattr(container, "_make") else type(container)(values)


def _versions(batch: Any) -> list[tuple[int, int]]:
    """Returns a value that changes when a tensor of the batch is replaced or written to."""
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append((id(tensor), 0 if tensor.is_inference() else tensor._version))
        return tensor

    apply_to_collection(batch, torch.Tensor, note, allow_frozen=True)
    return found


def _mean(values: Sequence[torch.Tensor], sizes: Sequence[float]) -> torch.Tensor:
    terms = [value * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True)]
    return torch.stack(terms).sum(0)


@contextmanager
def _metrics_kept(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what a repeated sample adds to the module's TorchMetrics."""
    states = [
        (metric, name, state.clone() if isinstance(state, torch.Tensor) else copy.copy(state))
        for metric in module.modules()
        if isinstance(metric, Metric)
        for name, state in metric.metric_state.items()
    ]
    yield
    for metric, name, state in states:
        setattr(metric, name, state)


class _Optimization(_AutomaticOptimization):
    """Makes a closure that runs Lightning's own forward and backward calls for each micro-batch."""

    def _make_closure(self, kwargs: dict[str, Any], optimizer: Any, batch_idx: int) -> Closure:
        strategy = self.trainer.strategy
        zero_grad = self._make_zero_grad_fn(batch_idx, optimizer)
        backward = self._make_backward_fn(optimizer)
        has_run = False

        def one_pass(batch: Any, weight: float) -> ClosureResult:
            nonlocal zero_grad
            result = self._training_step(kwargs | {"batch": batch})
            if zero_grad is not None:
                zero_grad()
                zero_grad = None
            if backward is not None and result.closure_loss is not None:
                backward(result.closure_loss * weight)
            return result

        def all_passes() -> ClosureResult:
            nonlocal has_run
            if has_run:
                raise _unsupported(
                    "an optimizer that calls its closure twice in a step, as LBFGS does",
                    "Choose another optimizer",
                )
            has_run, share = True, strategy._current()
            results = strategy._run_passes(one_pass)
            losses = [result.loss for result in results]
            loss = None if any(one is None for one in losses) else share.mean(losses)
            return ClosureResult(loss, extra=share.joined_outputs([r.extra for r in results]))

        return Closure(all_passes)


class _Logged(NamedTuple):
    """One call of `self.log` in one pass."""

    value: torch.Tensor
    samples: int
    options: dict[str, Any]


class _Results(_ResultCollection):
    """Logs one value for a rank's whole share, with the weight of that share.

    Values are held until the last pass has ended, which also keeps the waits of `sync_dist` out of
    the times that the shares follow.
    """

    def __init__(self, strategy: Strategy, training: bool) -> None:
        super().__init__(training)
        self._strategy = strategy
        self._held: dict[tuple[str, str, int], list[_Logged]] = {}
        self._calls: Counter[tuple[str, str]] = Counter()  # In this pass.
        self._samples: int | None = None  # Of the pass that is running.
        self._counted: set[str] = set()  # The values whose `batch_size` is a true count.
        self._has_flushed = False

    @contextmanager
    def holding(self, samples: int) -> Iterator[None]:
        self._samples = samples
        self._calls.clear()
        try:
            yield
        finally:
            self._samples = None

    def flush(self) -> None:
        held, self._held = self._held, {}
        for (_, name, _), calls in held.items():
            self._note_batch_sizes(name, calls)
        if not self._has_flushed:  # One rank's first count may be the batch size by chance.
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, self._counted)
            self._counted, self._has_flushed = set().union(*everyone), True
        for (hook, name, _), calls in held.items():
            self._log_share(hook, name, calls)

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        if isinstance(value, Metric):
            if self._samples != 0 or not any(self._strategy._current().sizes):
                super().log(fx, name, value, **options)
        elif self._samples is not None:
            self._calls[fx, name] += 1
            calls = self._held.setdefault((fx, name, self._calls[fx, name]), [])
            calls.append(_Logged(value, self._samples, options))
        elif self.batch is not None:  # A hook at the start or the end of a batch is logging.
            calls = [_Logged(value, sum(self._strategy._current().sizes), options)]
            self._note_batch_sizes(name, calls)
            self._log_share(fx, name, calls)
        else:
            super().log(fx, name, value, **options)

    def _log_share(self, hook: str, name: str, calls: list[_Logged]) -> None:
        options = calls[0].options
        reduction = getattr(options["reduce_fx"], "__name__", str(options["reduce_fx"])).lower()
        is_synced = options["sync_dist"] and not options["rank_zero_only"]
        dtype = torch.promote_types(calls[0].value.dtype, torch.float32)
        terms = [(c.value.to(dtype), n) for c in calls if (n := self._terms(name, c))]
        values, sizes = [value for value, _ in terms], [n for _, n in terms]
        value, size = calls[0].value.to(dtype), sum(sizes)
        if reduction in ("sum", "min", "max"):
            if values:
                value = getattr(torch, reduction)(torch.stack(values))
            elif is_synced or reduction == "sum":
                neutral = {"sum": 0, "min": torch.inf, "max": -torch.inf}[reduction]
                value = torch.full_like(value, neutral)
        elif not is_synced:
            value, size = (_mean(values, sizes), size) if values else (value, 1)
        else:
            value = _mean(values, sizes) if values else torch.zeros_like(value)
            if options["on_step"]:  # Lightning takes a plain mean of the ranks' values.
                group = options["sync_dist_group"]
                total = _sum_of_ranks(torch.tensor(size, device=value.device), group).item()
                value, size = value * (size * dist.get_world_size(group) / (total or 1)), total
            else:  # Lightning's mean of the ranks' sizes would round down on gloo.
                options = options | {"sync_dist_fn": _sum_of_ranks}
        super().log(hook, name, value, **options | {"batch_size": size})

    def _note_batch_sizes(self, name: str, calls: list[_Logged]) -> None:
        """A `batch_size` that has always been the DataLoader's stands for the batch's own size."""
        nominal = None, self._strategy._current().nominal_size
        if any(call.options["batch_size"] not in nominal for call in calls):
            self._counted.add(name)

    def _terms(self, name: str, call: _Logged) -> Any:
        given = call.options["batch_size"]
        if given is None or call.samples == 0 or name not in self._counted:
            return call.samples
        return torch.as_tensor(given).item()


def _sum_of_ranks(value: torch.Tensor, group: Any, reduce_op: object = None) -> torch.Tensor:
    total = value.clone()
    dist.all_reduce(total, group=group)
    return total
