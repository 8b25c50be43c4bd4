"""Data-parallel PyTorch training at one bit per parameter."""
