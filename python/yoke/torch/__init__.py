"""Uneven batches for DistributedDataParallel and DataParallel."""

from ._data_parallel import DataParallel
from ._loader import Loader
from ._probe import largest_batch
from ._report import RankReport, Report
from ._step import Step

__all__ = ["DataParallel", "Loader", "RankReport", "Report", "Step", "largest_batch"]
