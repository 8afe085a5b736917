"""Measures the memory of the tensors that are really alive."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveStorages(TorchDispatchMode):
    """After each operation, it adds up the present sizes of all storages that it has seen."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._lock = threading.RLock()  # Gloo's threads run their operations in this mode too.
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def now(self) -> int:
        with self._lock:
            return sum(storage.nbytes() for storage in self._storages)

    def __torch_dispatch__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:  # noqa: ANN401
        result = func(*args, **kwargs or {})
        with self._lock:
            count = len(self._storages)
            for t in tree_leaves(result):
                if isinstance(t, torch.Tensor) and not t.is_meta:
                    self._storages.add(t.untyped_storage())
            if len(self._storages) > count or "c10d" in str(func):  # A fetch resizes a storage.
                self.peak = max(self.peak, self.now())
        return result
