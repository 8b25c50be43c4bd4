"""Training that goes on after a fault, and without a dead rank. See docs/reference/failures.md."""

from horosign._elastic.run import run
from horosign._errors import HostsUpdatedInterrupt
from horosign.common.elastic import ObjectState, State
from horosign.torch.elastic.sampler import ElasticSampler
from horosign.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]
