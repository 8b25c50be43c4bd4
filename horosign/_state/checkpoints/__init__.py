"""Checkpoints: one file that rank 0 writes, or a folder in which each host writes its part."""
