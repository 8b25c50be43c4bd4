"""What the scripts share. Each is run as `SCRIPT FOLDER FAULT VICTIM`."""

import ctypes
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

FOLDER, FAULT, VICTIM = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])  # As launched.

(FOLDER / f"{os.getpid()}.pid").touch()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def note(name, value=None):
    (FOLDER / f"{name}.{RANK}.json").write_text(json.dumps(value))


def await_note(name, rank):
    while not (FOLDER / f"{name}.{rank}.json").exists():
        time.sleep(0.01)


def error_of(call, *args):
    try:
        call(*args)
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def strike(fault):
    note("struck", time.monotonic())
    match fault:
        case "raises":
            raise KeyError("lr")
        case "exits":
            sys.exit(0)
        case "vanishes":
            os._exit(3)
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "crashes":
            ctypes.string_at(0)
        case "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "SIGINT":  # A terminal sends it to the whole group.
            os.killpg(int(os.environ["LAUNCHER_PID"]), signal.SIGINT)
        case "SIGTERM":
            os.kill(int(os.environ["LAUNCHER_PID"]), signal.SIGTERM)
        case "cut":
            assert socket.gethostname() == f"host{RANK}", "only in a namespace of the test's own"
            path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
            subprocess.run(["ip", "link", "set", "eth0", "down"], env=path, check=True)
            return
    time.sleep(600)
