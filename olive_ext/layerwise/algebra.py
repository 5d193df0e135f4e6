"""The matrix algebra of calibration: torch, on a GPU if there is one."""

import warnings
from typing import Any

import numpy as np
import torch

from olive_ext.errors import OliveExtError


class Algebra:
    """Where the matrices live, and the type in which the large MatMuls are taken."""

    def __init__(self, device: str, threads: int) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise OliveExtError("'calibration_device' is cuda, but torch has no CUDA GPU here.")
        self.device = torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
        self.threads = threads
        quick = self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        self.fast = torch.bfloat16 if quick else torch.float32
        torch.set_num_threads(threads)

    def tensor(self, array: np.ndarray, dtype: Any = torch.float32) -> Any:
        with warnings.catch_warnings(action="ignore"):  # the array may be read-only, and is only read
            return torch.from_numpy(array).to(self.device, dtype)

    def product(self, x: np.ndarray, weights: Any) -> np.ndarray:
        """x @ weights.T, for weights in the fast type."""
        return (self.tensor(x, self.fast) @ weights.T).float().cpu().numpy()
