"""`DistributedOptimizer`, where Horovod keeps it."""

from horosign import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
