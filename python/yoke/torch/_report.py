"""What each rank did, and why."""

from dataclasses import dataclass
from statistics import median

from ._data import micro_batches
from ._schedule import Schedule


@dataclass(frozen=True)
class RankReport:
    device: str
    samples: int
    micro_batches: int
    busy_seconds: float
    reason: str


@dataclass(frozen=True)
class Report:
    """The medians of the last few timed steps. It has no ranks until one has been timed."""

    ranks: list[RankReport]
    seconds: float  # The busiest rank's time, and the all-reduce after it.
    all_reduce_seconds: float  # The part that the backward pass did not hide.
    efficiency: float  # The time of a perfect split, over the busiest rank's.
    advice: list[str]

    def __str__(self) -> str:
        if not self.ranks:
            return "No step has been timed yet."
        samples = sum(rank.samples for rank in self.ranks)
        width = max(len("device"), *(len(rank.device) for rank in self.ranks))
        lines = [
            f"training step: {samples} samples in {1e3 * self.seconds:.1f} ms, of which the "
            f"all-reduce took {1e3 * self.all_reduce_seconds:.1f} ms; "
            f"the split is {self.efficiency:.0%} of ideal",
            f"  rank  {'device':{width}}  samples  {'share':20}  busy  why",
        ]
        for number, rank in enumerate(self.ranks):
            bar = "█" * round(20 * rank.samples / samples)
            lines.append(
                f"  {number:4}  {rank.device:{width}}  {rank.samples:7}  {bar:20}"
                f"{rank.busy_seconds / self.seconds:6.0%}  {rank.reason}"
            )
        return "\n".join(lines + [f"advice: {line}" for line in self.advice])


def explain(schedule: Schedule, limits: list[int | None], min_share: int) -> Report:
    if not schedule.recent:
        return Report([], 0, 0, 0, [])
    shares = schedule.recent[-1].shares
    alike = [step for step in schedule.recent if step.shares == shares]
    busy = [
        max(median(step.busy[r] for step in alike), 1e-9) * (n > 0) for r, n in enumerate(shares)
    ]
    rates = [n / seconds if n else 0 for n, seconds in zip(shares, busy, strict=True)]
    all_reduce = median(step.all_reduce for step in schedule.recent)

    ranks = []
    for r, device in enumerate(schedule.devices):
        parts = len(micro_batches(shares[r], limits[r]))
        faster = rates[r] / min(rate for rate in rates if rate > 0)
        if not hasattr(schedule.policy, "observe"):
            reason = "the policy's share"
        elif shares[r] <= min_share:
            reason = "the least share"
        else:
            reason = f"{faster:.1f}x faster, " * (faster > 1.05)
            reason += f"measured over {schedule.timed_steps} steps"
        reason += f", in {parts} micro-batches" * (parts > 1)
        ranks.append(RankReport(device.name, shares[r], parts, busy[r], reason))
    efficiency = min(sum(shares) / sum(rates) / max(busy), 1)
    advice = _advise(sum(shares), rates, all_reduce)
    return Report(ranks, max(busy) + all_reduce, all_reduce, efficiency, advice)


def _advise(samples: int, rates: list[float], all_reduce: float) -> list[str]:
    """Weighs the fastest k ranks against all. A ring of k takes time in proportion to 1 - 1/k."""
    order = sorted(range(len(rates)), key=lambda r: -rates[r])

    def seconds(k: int) -> float:
        ring = (1 - 1 / k) / (1 - 1 / len(rates)) if k > 1 else 0
        return samples / sum(rates[r] for r in order[:k]) + all_reduce * ring

    best = min(range(1, len(rates) + 1), key=seconds)
    fraction = seconds(best) / seconds(len(rates))
    if fraction > 0.95:
        return []
    kept = ", ".join(map(str, sorted(order[:best])))
    return [
        f"The all-reduce costs more than some cards save. With only rank{'s' * (best > 1)} {kept}, "
        f"a step should take {fraction:.0%} of the time. A larger global batch helps too."
    ]
