"""Horovod's PyTorch interface: `import horosign.torch as hvd`.

Every name here is the same object as in `horosign`.
"""

from horosign import *  # noqa: F403
from horosign.torch import compression as compression
from horosign.torch import elastic as elastic
from horosign.torch import functions as functions
from horosign.torch import mpi_ops as mpi_ops
from horosign.torch import optimizer as optimizer
from horosign.torch import sync_batch_norm as sync_batch_norm
