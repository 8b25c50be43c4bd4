"""The arithmetic of local steps: distances, their codes and the outer step. It knows no network.

docs/maintainers/algorithms.md gives the rule, and csrc/kernels/types.h the codes.
"""
