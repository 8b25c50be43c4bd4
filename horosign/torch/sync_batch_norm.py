"""`SyncBatchNorm`, where Horovod keeps it."""

from horosign import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
