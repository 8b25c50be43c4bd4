"""`Compression`, where Horovod keeps it, and the base class for a compressor of one's own."""

from horosign._collectives.compression import Compression, Compressor

__all__ = ["Compression", "Compressor"]
