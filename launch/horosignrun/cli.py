"""The `horosignrun` command."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from horosignrun import _flags, _job
from horosignrun._errors import JobFailed, Refusal


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the launcher and return its exit status."""
    try:
        options = _flags.parse(sys.argv[1:] if arguments is None else arguments)
        if options.version:
            from importlib.metadata import version  # slow to import, and needed only here

            print(version("horosign"))
        elif options.check_build:
            # Elsewhere, so that a checkout in this directory does not hide what is installed.
            return subprocess.call([sys.executable, "-m", "horosign", "--needs-mpi"], cwd="/")
        else:
            _job.launch(options)
    except Refusal as refusal:
        _job.say(refusal)
        return 2
    except JobFailed as failure:
        _job.say(failure)
        return failure.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `horosignrun ... | head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        _job.say(error)
        return 1
    return 0
