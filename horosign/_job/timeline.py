"""Starting and stopping the Chrome trace."""

from __future__ import annotations

import os

from horosign._job.session import current


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record this rank's operations in a Chrome trace, which rank 0 writes to `file_path`.

    Call it on every rank to see them all in one view. `mark_cycles` has no effect, as the engine
    does not run in fixed cycles. Raises `OSError` on rank 0 if the file cannot be written.
    """
    session = current()
    path = os.fsencode(file_path)
    if b"\0" in path:
        raise ValueError(f"the timeline's path {file_path!r} has a null character")
    stop_timeline()
    try:
        session.engine.trace(path)
    except RuntimeError as error:
        raise OSError(str(error)) from None
    session.tracing = True


def stop_timeline() -> None:
    """Stop recording on this rank; on rank 0, close the file.

    It waits for nobody. After a `barrier()`, rank 0 has all ranks' earlier operations.
    """
    session = current()
    session.tracing = False
    session.engine.trace(None)
