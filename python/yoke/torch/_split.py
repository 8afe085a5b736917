"""Cuts the ranks' shares of a step into micro-batches."""

from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Split:
    """Every rank's number of samples in a step, and its number of micro-batches."""

    shares: list[int]
    passes: list[int]

    def sizes(self, rank: int) -> list[int]:
        """Returns the sizes of a rank's micro-batches, which differ by 1 at most."""
        share, count = self.shares[rank], self.passes[rank]
        return [b - a for a, b in pairwise(share * i // max(count, 1) for i in range(count + 1))]

    def largest(self, rank: int) -> int:
        return max(self.sizes(rank), default=0)


class Limits:
    """The most samples that each rank takes at a time.

    Ranks that were given no limit all make the same number of passes, since a program that set none
    may well have a collective in each. With SyncBatchNorm every rank does.
    """

    def __init__(
        self, given: list[int | None], default: int, smallest: int = 1, all_alike: bool = False
    ) -> None:
        self.fits = [0] * len(given)  # What each rank's memory is known to allow.
        self._given, self._default, self._smallest = given, default, smallest
        self._alike = [r for r, limit in enumerate(given) if limit is None or all_alike]

    def split(self, shares: list[int]) -> Split:
        passes = [self._passes_needed(r, share) for r, share in enumerate(shares)]
        most = max((passes[r] for r in self._alike), default=0)
        for r in self._alike:
            passes[r] = max(passes[r], min(most, shares[r] // self._smallest))
        return Split(shares, passes)

    def even_out(self, shares: list[int]) -> Split:
        """Splits the shares, after moving samples to any that is too small for its passes."""
        shares = list(shares)
        while True:
            split = self.split(shares)
            working = [r for r in self._alike if shares[r] > 0]
            if len({split.passes[r] for r in working}) <= 1:
                return split
            taker = min(working, key=lambda r: (split.passes[r], shares[r]))
            giver = max(working, key=lambda r: (self._passes_needed(r, shares[r]), shares[r]))
            if shares[giver] <= shares[taker] + 1:
                return split
            shares[giver] -= 1
            shares[taker] += 1

    def _passes_needed(self, rank: int, share: int) -> int:
        return -(-share // (self._given[rank] or max(self._default, self.fits[rank])))
