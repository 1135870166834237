"""Picks some tokens out of a tensor, and puts them back."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Indices:
    """A list of indices, copied once to each device that asks."""

    def __init__(self, values: NDArray[np.integer]) -> None:
        self._values = values
        self._copies: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self._values)

    def _on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            with torch.inference_mode(False):  # Autograd may have to save it later.
                host = torch.from_numpy(self._values.astype(np.int64))
                self._copies[device] = host.to(device, non_blocking=True)
        return self._copies[device]

    def take(self, x: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, self._on(x.device))

    def add(self, total: Tensor, axis: int, part: Tensor) -> None:
        total.index_add_(axis, self._on(total.device), part.to(total.dtype))

    def put(self, whole: Tensor, axis: int, part: Tensor) -> None:
        whole.index_copy_(axis, self._on(whole.device), part)


class Stretch:
    """Neighbouring indices. What it takes is a view."""

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._size = start, stop - start

    def take(self, x: Tensor, axis: int) -> Tensor:
        return x.narrow(axis, self._start, self._size)

    def add(self, total: Tensor, axis: int, part: Tensor) -> None:
        self.take(total, axis).add_(part)

    def put(self, whole: Tensor, axis: int, part: Tensor) -> None:
        self.take(whole, axis).copy_(part)
