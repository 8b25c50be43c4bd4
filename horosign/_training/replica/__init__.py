"""One wrapped optimizer on this rank, the ranks that hold the same, and how they compare."""
