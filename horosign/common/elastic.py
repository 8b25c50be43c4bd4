"""The elastic states that know nothing of torch."""

from horosign._elastic.state import ObjectState, State

__all__ = ["ObjectState", "State"]
