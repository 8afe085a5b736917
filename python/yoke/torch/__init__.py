"""Uneven batches for DistributedDataParallel."""

from ._loader import Loader
from ._probe import largest_batch
from ._report import RankReport, Report
from ._step import Step

__all__ = ["Loader", "RankReport", "Report", "Step", "largest_batch"]
