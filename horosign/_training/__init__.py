"""`DistributedOptimizer`. docs/architecture.md follows a step through its parts."""
