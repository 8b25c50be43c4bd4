"""How tests/gpu/check.py builds, runs and reports its steps. It needs only the standard library."""
