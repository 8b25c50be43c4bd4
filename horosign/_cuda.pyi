"""The CUDA kernels. The module exists only where the build found or fetched nvcc."""

# Machine code such as "sm_80", which serves its whole major family, and PTX such as "compute_75".
ARCHITECTURES: tuple[str, ...]
# Major and minor version of the CUDA runtime inside the module.
RUNTIME_VERSION: tuple[int, int]

def open(index: int) -> int:
    """The address of a GPU's `Gpu`, which lives as long as the process. Raises `RuntimeError`."""
