"""Chooses the compiler of the CUDA kernels: a toolkit on this machine, or NVIDIA's wheels.

Run as a program, it prints the wheels that a build here needs, one on each line.
"""

import ctypes
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

Version = tuple[int, int]

DRIVER_LIBRARY = "libcuda.so.1"  # WSL and containers offer it too, though not always /dev/nvidia0.
DEFAULT_TOOLKIT = "/usr/local/cuda"
# csrc/kernels/cuda/CMakeLists.txt has the same two limits.
OLDEST_NVCC = (11, 8)
OLDEST_GPU = (7, 5)

# The wheel for CUDA 12 holds only the assembler. The one for CUDA 13 leaves the versions of its
# companions open, though its assembler rejects what a later NVVM emits, so all are pinned.
WHEELS_MAJOR = 13
WHEELS_13_0 = {
    "nvidia-cuda-nvcc": "13.0.88",
    "nvidia-nvvm": "13.0.88",
    "nvidia-cuda-crt": "13.0.88",
    "nvidia-cuda-runtime": "13.0.96",
    "nvidia-cuda-cccl": "13.0.85",
}
WHEELS_13_2 = dict.fromkeys(WHEELS_13_0, "13.2.86")
NVCC_IN_WHEEL = "nvidia/cu13/bin/nvcc"

_COMPUTE_CAPABILITY = (75, 76)  # The driver's numbers for these attributes, major and minor.
_SECONDS = 120


class Refusal(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"horosign cannot build its CUDA kernels: {reason}\n"
            "To install it for the CPU alone, set HOROSIGN_CUDA=0."
        )


class Driver(NamedTuple):
    cuda: Version  # The newest CUDA that it knows. It runs every release of that major version.
    gpus: list[Version]  # Compute capabilities. A login node may have a driver and no GPU.


class Toolkit(NamedTuple):
    nvcc: str


class Wheels(NamedTuple):
    versions: dict[str, str]

    def requirements(self) -> list[str]:
        return [f"{name}=={version}" for name, version in self.versions.items()]


def read_driver() -> Driver | None:
    try:
        library = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    number = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(number)):
        return None  # A toolkit's stub of the driver fails every call.
    count = ctypes.c_int()
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        count.value = 0
    gpus = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        if not (
            library.cuDeviceGet(ctypes.byref(device), index)
            or library.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY[0], device)
            or library.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY[1], device)
        ):
            gpus.append((major.value, minor.value))
    return Driver((number.value // 1000, number.value % 1000 // 10), gpus)


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _output(*command: str) -> str | None:
    """What a program prints, or None if it fails."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _toolkits() -> list[str]:
    """Every nvcc on this machine, in the order of preference."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [f"{home}/bin" for home in homes if home]
    folders += [*os.get_exec_path(), f"{DEFAULT_TOOLKIT}/bin"]
    found = filter(None, (shutil.which("nvcc", path=folder) for folder in folders))
    return list(dict.fromkeys(map(os.path.abspath, found)))


def _objection(nvcc: str, driver: Driver | None) -> str | None:
    """Why the kernels cannot come from this compiler, judging by its version."""
    match = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version") or "")
    if not match:
        return f"`{nvcc} --version` gives no version"
    version = int(match[1]), int(match[2])
    if version < OLDEST_NVCC:
        return f"{nvcc} is of CUDA {_dotted(version)}, older than {_dotted(OLDEST_NVCC)}"
    if driver and version[0] > driver.cuda[0]:
        return (
            f"{nvcc} is of CUDA {_dotted(version)}, which a driver for CUDA "
            f"{_dotted(driver.cuda)} cannot run"
        )
    return None


def _compiles(nvcc: str) -> bool:
    """Whether it accepts the C++ compiler and the C library, which are often newer than it is."""
    host = (os.environ.get("CUDAHOSTCXX") or os.environ.get("CXX") or "c++").split(" -")[0]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text("#include <cmath>\n#include <memory>\n__global__ void probe() {}\n")
        flags = ["-std=c++17", "-ccbin", host, "-c", "-o", f"{folder}/probe.o"]
        return _output(nvcc, *flags, str(source)) is not None


def _wheels(driver: Driver | None) -> Wheels | str:
    """The wheels that suit this machine, or why none do and what to do instead."""
    if driver and driver.cuda[0] < WHEELS_MAJOR:
        other = {
            11: ", or install the toolkit of CUDA 11.8 and name its nvcc in CUDACXX",
            12: ", or install a CUDA 12 toolkit and name its nvcc in CUDACXX. `conda create -p "
            "~/cuda12 -c conda-forge cuda-nvcc cuda-version=12` puts one in ~/cuda12/bin",
        }.get(driver.cuda[0], "")
        return (
            f"NVIDIA's wheels hold nvcc only for CUDA {WHEELS_MAJOR}, and this driver is for CUDA "
            f"{_dotted(driver.cuda)}. Update the driver to release 580 or later{other}."
        )
    libc, libc_version = platform.libc_ver()
    if libc != "glibc" or platform.machine() not in ("x86_64", "aarch64"):
        return (
            "NVIDIA's wheels of nvcc need Linux with glibc, on x86-64 or 64-bit Arm. Install a "
            "CUDA toolkit and name its nvcc in CUDACXX."
        )
    # glibc 2.42 declares rsqrt, which clashes with CUDA's own declaration before 13.2.
    is_recent = tuple(map(int, re.findall(r"\d+", libc_version)[:2])) >= (2, 42)
    return Wheels(WHEELS_13_2 if is_recent else WHEELS_13_0)


def choose() -> Toolkit | Wheels | None:
    """The compiler that must build the kernels, or None where they are optional or unwanted."""
    setting = os.environ.get("HOROSIGN_CUDA", "")
    if setting not in ("", "0", "1"):
        sys.exit(
            f"HOROSIGN_CUDA is {setting!r}; set it to 1 to demand the CUDA kernels or to 0 to "
            "skip them, or leave it unset"
        )
    if setting == "0":
        return None
    is_demanded = setting == "1"
    driver = read_driver()
    if not driver and not is_demanded:
        return None
    if driver and driver.gpus and max(driver.gpus) < OLDEST_GPU and not is_demanded:
        raise Refusal(
            f"they need a GPU of compute capability {_dotted(OLDEST_GPU)} or later, and the best "
            f"here has {_dotted(max(driver.gpus))}. To build them for another machine, set "
            "HOROSIGN_CUDA=1."
        )
    if named := os.environ.get("CUDACXX"):
        # With both variables set, the build may be meant for a machine with another driver.
        if objection := _objection(named, None if is_demanded else driver):
            raise Refusal(f"{objection}. Name another nvcc in CUDACXX, or unset it.")
        return Toolkit(named)

    objections = {nvcc: _objection(nvcc, driver) for nvcc in _toolkits()}
    suitable = [nvcc for nvcc, objection in objections.items() if not objection]
    if working := next(filter(_compiles, suitable), None):
        return Toolkit(working)
    passed_over = [
        objection or f"{nvcc} cannot compile with this machine's C++ compiler"
        for nvcc, objection in objections.items()
    ]
    found = "; ".join(passed_over) or "there is no nvcc on this machine"
    wheels = _wheels(driver)
    if isinstance(wheels, Wheels):
        print(f"horosign takes nvcc from NVIDIA's wheels: {found}.", file=sys.stderr)
        return wheels
    if suitable:
        return Toolkit(suitable[0])  # CMake tries it too, and reports the compiler's own words.
    raise Refusal(f"{found}. {wheels}")


def requirements() -> list[str]:
    """What pip must add to the build's environment."""
    choice = choose()
    return choice.requirements() if isinstance(choice, Wheels) else []


def _installed_nvcc(wheels: Wheels) -> str:
    def installed(name: str) -> str | None:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return None

    if any(installed(name) != version for name, version in wheels.versions.items()):
        # They go into a folder of their own, because torch pins the runtime's wheel too.
        raise Refusal(
            "they need NVIDIA's wheels of nvcc, which pip does not fetch under "
            "--no-build-isolation. Leave that option out, or run `pip install --target DIR "
            f"{' '.join(wheels.requirements())}` and set CUDACXX=DIR/{NVCC_IN_WHEEL}, with the "
            "full path of a new folder for DIR."
        )
    return str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file(NVCC_IN_WHEEL))


def variables_for_cmake() -> dict[str, str]:
    """The environment that makes CMake use the chosen compiler, and fail if it cannot."""
    choice = choose()
    if choice is None:
        return {}
    nvcc = choice.nvcc if isinstance(choice, Toolkit) else _installed_nvcc(choice)
    return {"HOROSIGN_CUDA": "1", "CUDACXX": nvcc}


if __name__ == "__main__":
    for requirement in requirements():
        print(requirement)
