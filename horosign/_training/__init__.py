"""`DistributedOptimizer`. docs/architecture.md follows a gradient through its parts."""
