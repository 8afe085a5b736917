"""Loads one rank's micro-batches through a DataLoader."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from ._schedule import Epochs


def micro_batches(share: int, limit: int | None) -> list[int]:
    """Returns the sizes of as few micro-batches as hold the share, which differ by 1 at most."""
    count = -(-share // (limit or max(share, 1)))
    return [b - a for a, b in pairwise(share * i // max(count, 1) for i in range(count + 1))]


class _Shares(Dataset[list[Any]]):
    """An item is all of a rank's micro-batches in one step, so prefetching counts steps."""

    def __init__(self, dataset: Dataset[Any], collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    def __getitem__(self, batches: list[list[int]]) -> list[Any]:
        many = getattr(self.dataset, "__getitems__", None)
        return [self._collate(many(b) if many else [self.dataset[i] for i in b]) for b in batches]


def _unchanged(batches: list[Any]) -> list[Any]:
    return batches


class Feed:
    """Its DataLoader runs dry at a step whose shares are not fixed yet, and is then restarted."""

    def __init__(
        self, dataset: Dataset[Any], epochs: Epochs, limit: int | None, options: dict[str, Any]
    ) -> None:
        self._epochs, self._limit = epochs, limit
        self._order = -1, torch.empty(0)
        self._indices = _Indices()
        self._batches: Iterator[list[Any]] = iter(())
        shares = _Shares(dataset, options.pop("collate_fn", None) or default_collate)
        options["persistent_workers"] = options.get("num_workers", 0) > 0
        self._loader = DataLoader(
            shares, batch_size=None, sampler=self._indices, collate_fn=_unchanged, **options
        )
        self.prefetched_steps = self._loader.num_workers * (self._loader.prefetch_factor or 0)

    def reset(self) -> None:
        self._batches = iter(())

    def fetch(self, step: int, shares: dict[int, list[int]], rank: int) -> list[Any]:
        """Returns the micro-batches of the step after the last, or of any step after `reset`."""
        batches = next(self._batches, None)
        if batches is None:
            self._indices.make = lambda: self._indices_from(step, shares, rank)
            self._batches = iter(self._loader)
            batches = next(self._batches)
        return batches

    def _indices_from(
        self, step: int, shares: dict[int, list[int]], rank: int
    ) -> Iterator[list[list[int]]]:
        while step in shares:
            first = self._epochs.batch(step).start + sum(shares[step][:rank])
            own = self._order_of(step // self._epochs.steps)[first : first + shares[step][rank]]
            sizes = micro_batches(len(own), self._limit)
            yield [batch.tolist() for batch in torch.split(own, sizes)] if sizes else []
            step += 1

    def _order_of(self, epoch: int) -> torch.Tensor:
        if self._order[0] != epoch:
            random = torch.Generator().manual_seed((self._epochs.seed * 1_000_003 + epoch) % 2**63)
            order = torch.randperm(self._epochs.samples, generator=random, device="cpu")
            self._order = epoch, order if self._epochs.shuffle else order.sort().values
        return self._order[1]


class _Indices:
    """A sampler that starts afresh whenever it is asked to, as a DataLoader may ask twice."""

    def __init__(self) -> None:
        self.make: Callable[[], Iterator[list[list[int]]]] = lambda: iter(())

    def __iter__(self) -> Iterator[list[list[int]]]:
        return self.make()
