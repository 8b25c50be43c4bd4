"""The state of a training loop, under Horovod's module name."""

from horosign._elastic.torch_state import TorchState

__all__ = ["TorchState"]
