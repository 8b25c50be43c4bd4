"""Starting a job from Python."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

__all__ = ["run"]

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]


def _either(name: str, value: int | None, old_name: str, old: int | None) -> int | None:
    if value is not None and old is not None and value != old:
        raise ValueError(f"{old_name}={old} is the old name of {name}={value}; give only one")
    return value if old is None else old


def _listed(names: str | Iterable[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)


def run(
    func: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: _Path | None = None,
    host_discovery_script: _Path | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: _Path | None = None,
    disable_cache: bool | None = None,
    output_filename: _Path | None = None,
    verbose: bool | int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Iterable[str] | None = None,
    executable: _Path | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_Result]:
    """Call `func(*args, **kwargs)` on each rank of a new job, and return the results by rank.

        def train(lr):
            hs.init()
            return hs.rank() * lr

        hs.run(train, args=(0.5,), num_proc=2)  # [0.0, 0.5]

    The function, its arguments and its results travel by cloudpickle, so closures work and the
    hosts need no shared disk. The other arguments mean what horosignrun's flags do; `executable`
    is the ranks' Python. With `min_num_proc`, only the survivors' results are returned.

    Raises `ValueError` for a request that is refused, and `RuntimeError`, naming the rank and its
    error, if the job fails.
    """
    from horosignrun import _call, _flags, _job  # not at the top: ranks have no use for them

    if not callable(func):
        raise ValueError(f"func must be callable, not {type(func).__name__}")
    if use_gloo and use_mpi:
        raise ValueError("give use_gloo or use_mpi, not both; run() always uses MPI")
    values = {
        "--num-proc": _either(
            "num_proc", np if num_proc == 1 and np is not None else num_proc, "np", np
        ),
        "--min-np": _either("min_num_proc", min_num_proc, "min_np", min_np),
        "--max-np": _either("max_num_proc", max_num_proc, "max_np", max_np),
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--host-discovery-script": host_discovery_script,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interface": _listed(network_interface),
        "--network-interfaces": _listed(network_interfaces),
    }
    switches = {"--disable-cache": disable_cache, "--verbose": verbose, "--gloo": use_gloo}
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    flags += [flag for flag, is_on in switches.items() if is_on]
    if cooldown_range is not None:
        if len(cooldown_range) != 2:
            raise ValueError(f"cooldown_range must be two numbers, not {cooldown_range!r}")
        flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    python = os.fspath(executable or sys.executable)
    options = _flags.parse([*flags, "--", python, "-m", _call.__name__])
    call = _call.Call(func, tuple(args), dict(kwargs or {}))
    try:
        return [call.result(rank) for rank in _job.launch(options, call)]
    except _job.Interrupted as interruption:
        # The ranks are stopped; now the caller gets the signal that was meant for it.
        signal.raise_signal(interruption.number)
        raise
