"""`Compression`, where Horovod keeps it."""

from horosign import Compression

__all__ = ["Compression"]
