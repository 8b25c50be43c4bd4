"""The same measure and outer step as in parts.py, on whole blocks of fp32 in the CPU's memory."""

import numpy as np
import torch

from horosign import _kernels
from horosign._kernels import WORD_BITS
from horosign._outer.parts import BLOCK_INT16S, Code

_CPU = torch.device("cpu")


def _rows(shared: torch.Tensor, own: torch.Tensor) -> _kernels.Slots:
    rows = np.zeros(1, _kernels.STRETCH)
    rows["shared"], rows["weight"], rows["numel"] = shared.data_ptr(), own.data_ptr(), len(shared)
    return rows


def ballot_bytes(numel: int, code: Code) -> int:
    return numel * 4 if code is Code.WHOLE else numel // WORD_BITS * BLOCK_INT16S[code] * 2


def measure(shared: torch.Tensor, own: torch.Tensor, code: Code, ballot: np.ndarray) -> bool:
    """Write the distance of `own` from `shared` into `ballot`, and say whether it is finite."""
    rows, flag = _rows(shared, own), np.zeros(1, np.int32)
    table, stream = _kernels.table(rows, torch.float32), _kernels.stream(_CPU)
    _kernels.kernels(_CPU).measure(table, code, ballot.ctypes.data, flag.ctypes.data, stream)
    return not flag[0]


def step(
    shared: torch.Tensor, own: torch.Tensor, ballot: np.ndarray, code: Code, lr: float, is_own: bool
) -> None:
    """Take `lr` times the ballot from both. If it `is_own`, `own` also gets the ballot back."""
    rows, address = _rows(shared, own), ballot.ctypes.data
    table, stream = _kernels.table(rows, torch.float32), _kernels.stream(_CPU)
    ballots = address, 1, len(shared) // WORD_BITS, address if is_own else 0
    _kernels.kernels(_CPU).outer_step(table, code, *ballots, lr, 0.0, False, stream)
