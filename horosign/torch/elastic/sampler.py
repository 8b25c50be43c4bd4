"""The elastic sampler, under Horovod's module name."""

from horosign._elastic.sampler import ElasticSampler

__all__ = ["ElasticSampler"]
