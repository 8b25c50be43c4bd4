"""Runs tests/native/engine: the real engine on threads, with doubles for MPI, CUDA and NCCL.

ZeroMQ is real, over loopback.
"""

import ctypes
import functools
import os
import re
from pathlib import Path

import pytest
import zmq
from zmq.backend.cython import _zmq

from support import jobs
from support.jobs import need
from support.kernel_server import WITH_BUILT_KERNELS

SOURCES = jobs.ROOT / "tests/native/engine"
BUILD = jobs.ROOT / "build/engine-tests"
NCCL_HEADER = jobs.ROOT / "build/nccl/nccl.h"
NCCL_API = jobs.ROOT / "csrc/transport/nccl_api.h"
ZMQ_API = jobs.ROOT / "csrc/transport/zmq_api.h"
# `make stress-native` asks for more operations.
SECONDS = 3600 if "OPERATIONS" in os.environ else 300

STAGED = (
    "horosign: warning: CUDA tensors travel through pinned memory and MPI, not NCCL, because {}; "
    "HOROSIGN_GPU_TRANSPORT=mpi chooses this without a warning\n"
)
# All that a test may print, over all of its ranks. The others print nothing.
LOGS = {
    "one_rank_without_nccl_makes_all_stage": STAGED.format(
        "rank 1 has no NCCL (cannot open libnccl.so.2: it is not loaded)"
    ),
    "ranks_that_share_a_gpu_stage": STAGED.format("ranks 1, 2 share a GPU"),
    "ranks_that_have_used_nccl_stage_once_it_is_taken": STAGED.format(
        'torch.distributed or voters="hosts" uses NCCL on these GPUs already, and two '
        "communicators at once can deadlock"
    ),
    "a_call_that_is_forced_to_block_is_not_aborted_but_its_rank_still_fails": (
        "horosign: warning: NCCL or the GPU of rank 0 on node has not stopped in 5 s, and may yet "
        "write to the tensors of failed operations; unset NCCL_COMM_BLOCKING if it is 1, and "
        "restart this process\n"
    ),
}


def names_in(*files):
    sources = "".join(path.read_text() for file in files for path in sorted(SOURCES.glob(file)))
    return re.findall(r"^TEST\(\s*(\w+)\)", sources, re.MULTILINE)


RUNS = [("address", name) for name in names_in("test_*.cpp")]
RUNS += [("thread", name) for name in names_in("test_stress.cpp", "test_faults.cpp")]
# Large payloads are slow under ThreadSanitizer, and take no path that the smaller ones do not.
RUNS += [("thread", name) for name in names_in("test_zmq.cpp") if "large_payload" not in name]
# The others are about NCCL, whatever carries the control messages.
RUNS_OVER_ZMQ = [
    ("address", name) for name in names_in("test_collectives.cpp") if "nccl" not in name
]
RUNS_OVER_ZMQ += [
    (kind, name) for kind in ("address", "thread") for name in names_in("test_stress.cpp")
]


@functools.cache
def libzmq():
    """The file of the libzmq that pyzmq uses. Its extension would not load without Python."""
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the file.
    assert ctypes.CDLL(None).dladdr(ctypes.CDLL(_zmq.__file__).zmq_version, found)
    return os.fsdecode(found[0])


@functools.cache
def build(sanitizer):
    need("cmake", "ninja")
    done = jobs.run(["cmake", "-S", SOURCES, "-B", BUILD, "-G", "Ninja", WITH_BUILT_KERNELS])
    command = ["cmake", "--build", BUILD, "--target", sanitizer]
    return done if done.returncode else jobs.run(command, timeout=900)


def check_run(sanitizer, name, **variables):
    env = {"LIBZMQ": libzmq(), **variables}
    built = build(sanitizer)
    assert not built.returncode, built.stdout + built.stderr
    done = jobs.run([BUILD / sanitizer, name], timeout=SECONDS, env=env)
    if "unexpected memory mapping" in done.stderr:
        # Older ThreadSanitizers cannot start where the kernel randomizes addresses widely.
        done = jobs.run(["setarch", "-R", BUILD / sanitizer, name], timeout=SECONDS, env=env)
    assert (done.returncode, done.stderr) == (0, LOGS.get(name, "")), done.stderr


@pytest.mark.parametrize(("sanitizer", "name"), RUNS)
def test_under_a_sanitizer(sanitizer, name):
    check_run(sanitizer, name)


@pytest.mark.parametrize(("sanitizer", "name"), RUNS_OVER_ZMQ)
def test_over_zmq_under_a_sanitizer(sanitizer, name):
    check_run(sanitizer, name, OVER_ZMQ="1")


def compile_against_nccl(api, folder):
    """Compile a check of each function, constant and field in `api`, the text of nccl_api.h."""
    need("nvcc", "c++")
    if not NCCL_HEADER.exists():
        pytest.skip("`make test` fetches nccl.h")
    steps = jobs.run(["nvcc", "--dryrun", "-x", "cu", "-c", "/dev/null"]).stderr
    folders = re.findall(r'INCLUDES="-I([^"]+)"', steps)
    cuda = next((f for f in [*folders, "/usr/include"] if Path(f, "cuda_runtime.h").exists()), None)
    if cuda is None:
        pytest.skip("CUDA's headers are not installed")
    functions = re.findall(r"\(\*(\w+)\)\(", api)
    constants = re.findall(r"\bk(\w+) = ", api)
    checks = [f"SAME_FUNCTION({name});" for name in functions]
    checks += [f"SAME_CONSTANT({name});" for name in constants]
    fields = re.findall(r"(\w+) = ", re.findall(r"struct Config \{(.*?)\}", api, re.DOTALL)[0])
    checks += [f"SAME_FIELD({name});" for name in fields]
    checks += [f"SAME_DEFAULT({name});" for name in fields if name not in ("size", "version")]
    checks.append(f"static_assert(sizeof(ours::Api) == {len(functions)} * sizeof(void (*)()));")
    (folder / "transport").mkdir()
    (folder / "transport/nccl_api.h").write_text(api)
    (folder / "declared.inc").write_text("\n".join(checks))
    includes = ["-I", folder, "-isystem", NCCL_HEADER.parent, "-isystem", cuda]
    source = SOURCES / "nccl_declarations.cpp"
    return jobs.run(["c++", "-std=c++17", "-fsyntax-only", *includes, source], timeout=300)


def test_every_nccl_declaration_agrees_with_nccls_header(tmp_path):
    done = compile_against_nccl(NCCL_API.read_text(), tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_wrong_nccl_declaration_would_not_compile(tmp_path):
    api = NCCL_API.read_text().replace("kBfloat16 = 9", "kBfloat16 = 10")
    api = api.replace("(*Send)(const void*, size_t", "(*Send)(const void*, int")
    api = api.replace("0xcafebeef", "0xcafebabe").replace("int minCTAs", "float minCTAs")
    done = compile_against_nccl(api.replace("DataType, RedOp", "RedOp, DataType"), tmp_path)
    assert done.stderr.count("error: static") == 5, done.stderr


def test_each_nccl_function_is_loaded_under_its_own_name():
    declared = re.findall(r"\(\*(\w+)\)\(", NCCL_API.read_text())
    loaded = re.findall(r'find\(api\.(\w+), "(\w+)"\)', NCCL_API.with_suffix(".cpp").read_text())
    assert declared
    assert loaded == [(name, f"nccl{name}") for name in declared]


def test_every_zmq_constant_agrees_with_pyzmq():
    ours = {
        re.sub(r"(?<=.)([A-Z])", r"_\1", name).upper(): int(value, 0)
        for name, value in re.findall(r"\bk(\w+) = (\w+)", ZMQ_API.read_text())
    }
    assert ours
    assert ours == {name: getattr(zmq, name) for name in ours}


def test_each_zmq_function_is_loaded_under_its_own_name():
    declared = re.findall(r"\(\*(\w+)\)\(", ZMQ_API.read_text())
    loaded = re.findall(r'find\((\w+), "(\w+)"\)', ZMQ_API.with_suffix(".cpp").read_text())
    assert declared
    assert loaded == [(name, f"zmq_{name}") for name in declared]


def test_every_zmq_function_agrees_with_zmqs_header(tmp_path):
    need("c++")
    source = tmp_path / "declarations.cpp"

    def compiled(*lines):
        source.write_text("\n".join(["#include <zmq.h>", "#include <type_traits>", *lines]))
        return jobs.run(["c++", "-std=c++17", "-fsyntax-only", source])

    if compiled().returncode:
        pytest.skip("zmq.h is not installed; Debian has it in libzmq3-dev")
    api = ZMQ_API.read_text()
    done = compiled(
        api.replace("Msg*", "zmq_msg_t*"),
        "using namespace horosign::zmq;",
        "static_assert(sizeof(Msg) == sizeof(zmq_msg_t) && alignof(Msg) == alignof(zmq_msg_t));",
        *(
            f"static_assert(std::is_same_v<decltype(Api::{name}), decltype(&zmq_{name})>);"
            for name in re.findall(r"\(\*(\w+)\)\(", api)
        ),
    )
    assert done.returncode == 0, done.stderr
