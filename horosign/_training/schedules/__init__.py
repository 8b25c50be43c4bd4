"""When a rank casts, waits and commits."""
