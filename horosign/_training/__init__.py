"""DistributedOptimizer: `optimizer` is its face, and `voting` or `averaging` does its work."""
