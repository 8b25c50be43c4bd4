"""The handle that torch.distributed gets for an operation."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from horosign._backend.operations import Call, Started, Tensors
from horosign._errors import HorosignError

_POLL_SECONDS = 0.001


class Work(dist.Work):
    """It writes the parts that have been `started` to the `outputs` once it is seen to be done.

    An output of None stands for a part that this rank does not want.
    """

    def __init__(
        self, call: Call, started: Sequence[Started], outputs: Sequence[torch.Tensor | None]
    ) -> None:
        super().__init__()
        self._call, self._started, self._outputs = call, started, outputs
        self.before_waiting: Callable[[], None] | None = None

    @property
    def is_written(self) -> bool:
        return not self._started

    def writes_to(self, addresses: Collection[int]) -> bool:
        return any(own is not None and own.data_ptr() in addresses for own in self._outputs)

    def poll(self) -> bool:
        return all(started.pending.poll() for started in self._started)

    def write(self) -> None:
        """Wait for the engine, and fill the outputs."""
        if self.is_written:
            return
        parts = [part for own in self._started for part in own.parts(own.pending.wait())]
        pairs = [(o, p) for o, p in zip(self._outputs, parts, strict=True) if o is not None]
        for output, part in pairs:
            if (output.numel(), output.dtype) != (part.numel(), part.dtype):
                raise self._call.refusal(
                    f"received {part.numel()} elements of {part.dtype} for an output with "
                    f"{output.numel()} of {output.dtype}; give each output the size and dtype of "
                    "what is sent to it, and pass the same root on all ranks"
                )
        # As on torch's own back ends, autograd does not see the write, and any tensor may take it.
        with torch.inference_mode():
            for output, part in pairs:
                output.data.copy_(part.view(output.shape))
        self._started = ()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """With no `timeout`, it has the job's deadlines."""
        deadline = time.monotonic() + (seconds := timeout.total_seconds())
        while seconds > 0 and not self.poll():
            if time.monotonic() > deadline:
                raise HorosignError(
                    f"{self._call.refusal(f'has not ended within its timeout of {seconds:g} s')}; "
                    "see whether every rank of the group has called it"
                )
            time.sleep(_POLL_SECONDS)
        if (earlier := self.before_waiting) is not None:
            self.before_waiting = None
            earlier()
        self.write()
        return True

    def is_completed(self) -> bool:
        return self.poll() and self.wait()

    def is_success(self) -> bool:
        return self.is_written

    def result(self) -> Tensors:  # type: ignore[override]
        self.wait()
        return [output for output in self._outputs if output is not None]

    def get_future(self) -> torch.futures.Future[Tensors]:
        """It waits, since no thread of Python's is there to complete a future later."""
        future: torch.futures.Future[Tensors] = torch.futures.Future()
        future.set_result(self.result())
        return future
