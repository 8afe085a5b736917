"""Reads an IterableDataset on rank 0, and hands each rank its micro-batches."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from ._epochs import Epochs
from ._group import Group
from ._split import Split


class Stream:
    """It reads one batch ahead, and so knows which is the last."""

    def __init__(
        self, dataset: IterableDataset[Any], epochs: Epochs, options: dict[str, Any]
    ) -> None:
        self._epochs = epochs
        self._collate = options.pop("collate_fn", None) or default_collate
        self._pins = options.pop("pin_memory", False) and torch.cuda.is_available()
        if not options.get("num_workers"):
            options.pop("persistent_workers", None)
        self._loader = DataLoader(dataset, epochs.global_batch, collate_fn=list, **options)
        self._samples: Iterator[Any] | None = None
        self._batch: list[Any] = []
        self._next: list[Any] = []
        self._index = -1  # Of `_batch`, in its epoch.

    def reset(self) -> None:
        self._samples, self._batch, self._next = None, [], []

    def close(self) -> None:
        self.reset()
        self._loader._iterator = None  # It holds persistent workers.

    def seek(self, epoch: int, index: int) -> tuple[int, bool]:
        """Reads up to a batch. Returns its size, which is 0 past the end, and if it is the last."""
        if self._samples is None:
            if set_epoch := getattr(self._loader.dataset, "set_epoch", None):
                set_epoch(epoch)
            self._samples, self._index = chain.from_iterable(self._loader), -1
            self._next = self._read(self._samples)
        while self._index < index:
            self._batch, self._next = self._next, self._read(self._samples)
            self._index += 1
        return len(self._batch), not self._next

    def fetch(self, split: Split, group: Group) -> list[Any] | None:
        """Returns this rank's micro-batches, or None if rank 0 raises."""
        parts: list[list[Any] | None] = []
        try:
            for rank in range(group.size if group.rank == 0 else 0):
                parts.append([self._collate(list(b)) for b in split.cut(self._batch, rank)])
            mine = group.scatter_objects(parts)
        except Exception:
            if group.rank == 0:
                group.scatter_objects([None] * group.size)
            raise
        return pin_memory(mine) if self._pins else mine  # type: ignore[no-untyped-call, unused-ignore]

    def _read(self, samples: Iterator[Any]) -> list[Any]:
        batch = list(islice(samples, self._epochs.global_batch))
        return [] if self._epochs.drop_last and len(batch) < self._epochs.global_batch else batch
