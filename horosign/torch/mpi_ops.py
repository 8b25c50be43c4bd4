"""Lifecycle, queries, ops, collectives and process sets, where Horovod keeps them."""

from horosign import *  # noqa: F403
