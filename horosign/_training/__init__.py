"""`DistributedOptimizer`. docs/maintainers/architecture.md follows a step through its parts."""
