"""What the launcher and the ranks' keepers say to each other. It all travels through mpirun.

Down go the command, as arguments, and a few settings, in one variable. Up come frames, on each
keeper's stderr, which mpirun merges into its own. So the launcher listens on no port.
"""

import binascii
import os
import re
from urllib.parse import quote, unquote_to_bytes

SETTINGS = "HOROSIGNRUN_SETTINGS"
_OVERFLOW = "HOROSIGNRUN_COMMAND_"
REPLY_FD = "HOROSIGNRUN_REPLY_FD"

# The kinds of frame.
STARTED = b"S"  # the host's name
JOINED = b"J"  # every rank has entered MPI_Init; only under --min-np
STAGE = b"G"  # lines of _stages.py
STDOUT = b"O"
STDERR = b"E"
REPLY = b"R"  # bytes for `horosign.run`
ENDED = b"X"  # JSON: its return code, whether it was told to stop, and whether it left MPI open

# mpirun reads pipes in blocks of 4,096 bytes or a multiple, and merges them block by block. Frames
# of one size that divides 4,096, each written at once, are therefore never cut in two.
FRAME_BYTES = 512
_PAYLOAD_BYTES = 360
_FRAME = re.compile(rb"@horosign (\d+) ([A-Z]) ((?:[\w+/]{4})*(?:[\w+/]{3}=|[\w+/]{2}==)?) *\.")
_ARGUMENT_BYTES = 60_000  # Linux allows 128 KiB


def frames(rank: int, kind: bytes, payload: bytes) -> list[bytes]:
    pieces = (payload[at : at + _PAYLOAD_BYTES] for at in range(0, len(payload), _PAYLOAD_BYTES))
    texts = (binascii.b2a_base64(piece, newline=False) for piece in pieces)
    return [
        (b"@horosign %d %s %s" % (rank, kind, t)).ljust(FRAME_BYTES - 2) + b".\n" for t in texts
    ]


def parse_frame(line: bytes) -> tuple[int, bytes, bytes] | None:
    """The rank, kind and payload of `line`, or None if mpirun wrote the line itself."""
    match = _FRAME.search(line)
    return (int(match[1]), match[2], binascii.a2b_base64(match[3])) if match else None


def encode_command(command: list[str]) -> tuple[str, dict[str, str]]:
    """Hide the command from mpirun, which acts on `:` and `--mca` anywhere and strips quotes.

    Gives one argument, and variables that hold the rest of a command too long for that.
    """
    text = " ".join(quote(os.fsencode(word), safe="/=,@+") for word in command)
    first, *rest = (text[at : at + _ARGUMENT_BYTES] for at in range(0, len(text), _ARGUMENT_BYTES))
    return first, {f"{_OVERFLOW}{index:04}": piece for index, piece in enumerate(rest)}


def take_command(argument: str) -> list[bytes]:
    """Undo `encode_command`, and remove its variables from the environment."""
    rest = [os.environ.pop(name) for name in sorted(os.environ) if name.startswith(_OVERFLOW)]
    return [unquote_to_bytes(word) for word in "".join([argument, *rest]).split(" ")]
