"""Builds tests/native/kernels and calls kernels through it, with NumPy arrays for pointers."""

import functools
import os
import shlex
import signal
import struct
import subprocess
import tempfile

import numpy as np
import pytest

from support import ROOT, jobs

KERNELS = ("cast", "commit", "unpack", "tally", "count", "compare", "reduce", "copy", "advance")
KERNELS += ("measure", "outer_step")
CROSS_COMPILER = "aarch64-linux-gnu-g++"
CALL_SECONDS = 120
# The kernels compile slowly, so the tests' programs link those of `make build` if there are any.
LIBRARY = ROOT / "build/dev/csrc/kernels/libhorosign_kernels.a"
WITH_BUILT_KERNELS = f"-DKERNELS={LIBRARY if LIBRARY.exists() else 'horosign_kernels'}"


def configure(folder, *options, **env):
    jobs.need("cmake", "ninja")
    source = ROOT / "tests/native/kernels"
    return jobs.run(["cmake", "-S", source, "-B", folder, "-G", "Ninja", *options], env=env)


@functools.cache
def built(program, machine, *options):
    """The program, brought up to date in the folder for `machine`."""
    folder = ROOT / "build/kernel-tests" / machine
    done = configure(folder, f"-DHOROSIGN_CUDA={int(machine == 'gpu')}", *options)
    if not done.returncode:
        done = jobs.run(["cmake", "--build", folder, "--target", program], timeout=600)
    assert not done.returncode, done.stdout + done.stderr
    return folder / program


def command_for(target):
    if target == "emulated-neon":
        jobs.need(CROSS_COMPILER, "qemu-aarch64")
        options = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
        options.append(f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}")
        return ["qemu-aarch64", built("serve", "aarch64", *options), "neon"]
    if target == "cuda":
        # For instance "compute-sanitizer --error-exitcode 1 --log-file /dev/stderr".
        wrapper = shlex.split(os.environ.get("HOROSIGN_TEST_CUDA_WRAPPER", ""))
        return [*wrapper, built("serve_cuda", "gpu"), "0"]
    program = "serve_grid" if target == "cuda-on-host" else "serve"
    return [built(program, "host", WITH_BUILT_KERNELS), target]


class Server:
    """One target's kernels. Arguments follow the order of the fields in csrc/kernels/types.h."""

    def __init__(self, target):
        self.is_gpu = target in ("cuda", "cuda-on-host")
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            command_for(target),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=jobs.environment(ASAN_OPTIONS="detect_leaks=0"),
        )

    def close(self):
        self._process.communicate(timeout=CALL_SECONDS)
        self._errors.seek(0)
        with self._errors:
            assert not self._process.returncode, self._errors.read()

    def call(self, kernel, *arguments, offsets=(0,)):
        """Run `kernel` and update its arrays in place.

        None is a null pointer, a tuple a struct and a list a list. The arrays start `offsets`
        elements past an aligned address, taking these in turn.
        """
        arrays = {}

        def encode(value):
            if isinstance(value, list):
                return encode((len(value), *value))
            if isinstance(value, tuple):
                return b"".join(map(encode, value))
            if isinstance(value, np.ndarray):
                value, _ = arrays.setdefault(id(value), (len(arrays) + 1, value))
            return struct.pack("d", value) if isinstance(value, float) else _integer(value or 0)

        call = encode((KERNELS.index(kernel), *arguments))
        request = [_integer(len(arrays))]
        for number, array in arrays.values():
            offset = offsets[number % len(offsets)] * array.itemsize
            request += [_integer(array.nbytes), _integer(offset), array.tobytes()]
        self._exchange(b"".join(request) + call, [array for _, array in arrays.values()])

    def _exchange(self, request, arrays):
        previous = signal.signal(signal.SIGALRM, lambda *_: self._process.kill())
        signal.alarm(CALL_SECONDS)
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            for array in arrays:
                reply = self._process.stdout.read(array.nbytes)
                if len(reply) < array.nbytes:
                    raise BrokenPipeError
                array[...] = np.frombuffer(reply, array.dtype).reshape(array.shape)
        except BrokenPipeError:
            status = self._process.wait()
            self._errors.seek(0)
            pytest.fail(f"the kernel server ended with status {status}\n{self._errors.read()}")
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, previous)


def _integer(value):
    return struct.pack("q", value)
