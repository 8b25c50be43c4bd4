"""What nvcc makes of the kernels, and how the build chooses whether to ask it."""

import re
import sys

import pytest

from horosign import _kernels
from support import DEVICE, jobs
from support.jobs import need
from support.kernel_server import configure

# In 4 dtypes: 4 casts, 4 commits, advance, unpack, measure, the outer step. 9 reductions.
# 3 tallies. Count, compare, copy.
KERNELS = (4 + 4 + 4) * 4 + 9 + 3 + 3
BUILD = jobs.ROOT / "build/dev"

with_module = pytest.mark.skipif(not _kernels.cuda_built(), reason="built without CUDA")


@pytest.fixture(scope="module")
def compiled():
    need("nvcc")
    if not _kernels.cuda_built():
        pytest.skip("HOROSIGN_CUDA is 0, or nvcc does not work with this compiler")
    assert (BUILD / "ptxas.log").exists(), "this reads what `make build` leaves; run that first"
    return BUILD


@pytest.fixture(scope="module")
def ptx(compiled):
    """The code of each kernel, by its mangled name."""
    (path,) = compiled.glob("kernels*.ptx")
    entries = dict(entry.split("(", 1) for entry in path.read_text().split(".entry ")[1:])
    assert len(entries) == KERNELS
    return entries


def test_every_kernel_compiles_for_every_family_without_spills(compiled):
    reports = re.findall(
        r"entry function '(\w+)' for 'sm_(\d+)'.*?(\d+) bytes stack frame, "
        r"(\d+) bytes spill stores, (\d+) bytes spill loads",
        (compiled / "ptxas.log").read_text(),
        re.DOTALL,
    )
    known = map(int, re.findall(r"sm_(\d+)", jobs.run(["nvcc", "--list-gpu-code"]).stdout))
    families = {max(75, number // 10 * 10) for number in known}
    assert sorted(int(report[1]) for report in reports) == sorted([*families] * KERNELS)
    assert [report for report in reports if report[2:] != ("0", "0", "0")] == []


def test_the_arithmetic_is_exact(ptx):
    """Without its .rn, ptxas would be free to fuse a multiplication with an addition."""
    inexact = r"\b(?:fma|mad)\.\S*f(?:32|64)|\b(?:add|sub|mul)\.f(?:32|64)|\.ftz|\.approx|div\.full"
    for name, code in ptx.items():
        assert re.findall(inexact, code) == [], name


@pytest.mark.parametrize(
    ("body", "access"),
    [("4Cast", "ld"), ("6Commit", "ld"), ("6Commit", "st"), ("6Unpack", "st"), ("6Reduce", "st")],
)
def test_tensors_move_sixteen_bytes_at_a_time(ptx, body, access):
    kernels = {name: code for name, code in ptx.items() if body in name}
    assert kernels
    for name, code in kernels.items():
        assert re.search(rf"\b{access}(\.global|\.wb)*\.(v4\.[ufb]32|v2\.[ufb]64)", code), name
        assert "st.v2.u16" not in code, name


@pytest.mark.parametrize("path", ["avx2", "avx512"])
def test_wider_code_cannot_reach_a_narrower_path_through_the_linker(path):
    need("nm")
    objects = list(BUILD.rglob(f"{path}.cpp.o"))
    if not objects:
        pytest.skip("`make build` has not run, or this is not an x86-64 machine")
    functions = re.findall(r" [TW] (.*)", jobs.run(["nm", "-C", *objects]).stdout)
    assert functions == [f"horosign::cpu::{path}_kernels()"]


def configured(folder, **env):
    done = configure(folder, **{"HOROSIGN_CUDA": "", **env})
    ninja = folder / "build.ninja"
    has_cuda = ninja.exists() and "kernels.cu" in ninja.read_text()
    return done.returncode, has_cuda, " ".join((done.stdout + done.stderr).split())


def test_the_build_skips_cuda_or_stops_as_horosign_cuda_says(tmp_path):
    absent = str(tmp_path / "no-nvcc")
    assert configured(tmp_path, HOROSIGN_CUDA="0")[:2] == (0, False)
    status, has_cuda, said = configured(tmp_path, CUDACXX=absent)
    assert (status, has_cuda) == (0, False)
    assert "built without its CUDA kernels: there is no" in said
    status, _, said = configured(tmp_path, CUDACXX=absent, HOROSIGN_CUDA="1")
    assert status
    assert "cannot build its CUDA kernels: there is no" in said
    assert "set HOROSIGN_CUDA=0" in said
    status, _, said = configured(tmp_path, HOROSIGN_CUDA="yes")
    assert status
    assert "HOROSIGN_CUDA is 'yes'" in said


def test_an_nvcc_that_refuses_the_host_compiler_is_skipped_with_its_own_words(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\nprintf '%s' 'unsupported \"GNU\" version; \\x ${y}' >&2\nexit 1\n")
    nvcc.chmod(0o755)
    status, has_cuda, said = configured(tmp_path / "build", CUDACXX=str(nvcc))
    assert (status, has_cuda) == (0, False)
    assert "CMake Warning" in said
    assert 'unsupported "GNU" version; \\x ${y}' in said
    assert configured(tmp_path / "build", CUDACXX=str(nvcc), HOROSIGN_CUDA="1")[0]


@with_module
def test_the_module_says_what_it_was_built_for():
    from horosign import _cuda

    assert {"sm_75", "sm_80", "sm_90", "compute_75"} <= set(_cuda.ARCHITECTURES)
    assert _cuda.RUNTIME_VERSION >= (11, 8)


@with_module
def test_the_module_needs_no_cuda_library_and_shares_no_cuda_symbol():
    from horosign import _cuda

    need("readelf")
    assert "libcud" not in jobs.run(["readelf", "--dynamic", _cuda.__file__]).stdout
    symbols = jobs.run(["readelf", "--dyn-syms", "--wide", _cuda.__file__]).stdout
    assert "PyInit__cuda" in symbols
    assert re.findall(r" _*cuda[A-Z]\w+", symbols) == []


@with_module
def test_without_a_gpu_opening_one_raises_and_says_what_is_needed():
    script = "from horosign import _cuda; _cuda.open(0)"
    done = jobs.run([sys.executable, "-c", script], env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    assert re.search("RuntimeError: cannot use cuda:0: .* NVIDIA driver for CUDA", done.stderr)


@pytest.mark.skipif(DEVICE == "cpu", reason="HOROSIGN_TEST_DEVICE names no GPU")
def test_a_gpu_is_opened_once_and_one_that_does_not_exist_is_refused():
    from horosign import _cuda

    assert _cuda.open(0) == _cuda.open(0)
    with pytest.raises(RuntimeError, match="cannot use cuda:99: this process sees"):
        _cuda.open(99)
