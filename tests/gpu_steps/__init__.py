"""How tests/gpu_check.py builds, runs and reports its steps. It needs only the standard library."""
