"""Which nvcc an installation takes, and what `python -m horosign` says of the GPUs.

The driver is a double, and so is every nvcc. `make check-install` builds with the real wheels.
"""

import os
import platform
import sys

import pytest
import torch

import horosign_nvcc
from horosign import __main__ as report
from horosign import _kernels
from horosign_nvcc import WHEELS_13_0, WHEELS_13_2, Refusal, Toolkit, Wheels, choose
from support import jobs
from support.jobs import need


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    need("c++")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = jobs.ROOT / "tests/native/driver/fake_driver.cpp"
    done = jobs.run(["c++", "-std=c++17", "-shared", "-fPIC", source, "-o", library])
    assert done.returncode == 0, done.stderr
    return library


class Machine:
    """An x86-64 machine that has neither driver nor toolkit until it is given them."""

    def __init__(self, folder, patch, library):
        self.folder, self.patch, self.library = folder, patch, library
        for name in ("HOROSIGN_CUDA", "CUDACXX", "CUDA_HOME", "CUDA_PATH"):
            patch.setenv(name, "")
        patch.setenv("PATH", str(folder / "on-path/bin"))
        patch.setattr(sys, "path", [str(folder / "packages")])
        patch.setattr(horosign_nvcc, "DEFAULT_TOOLKIT", str(folder / "default"))
        patch.setattr(horosign_nvcc, "DRIVER_LIBRARY", str(folder / "libcuda.so.1"))
        self.platform("x86_64", "glibc", "2.36")

    def platform(self, processor, *libc):
        self.patch.setattr(platform, "machine", lambda: processor)
        self.patch.setattr(platform, "libc_ver", lambda: libc)

    def set(self, **variables):
        for name, value in variables.items():
            self.patch.setenv(name, str(value))

    def driver(self, cuda, gpus="90"):
        self.patch.setattr(horosign_nvcc, "DRIVER_LIBRARY", str(self.library))
        self.set(FAKE_DRIVER_CUDA=cuda, FAKE_DRIVER_GPUS=gpus)

    def toolkit(self, version, home="on-path", compiles=True):
        nvcc = self.folder / home / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        answer = f"echo 'Cuda compilation tools, release {version}, V{version}.1'"
        nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && {answer} || exit {int(not compiles)}')
        nvcc.chmod(0o755)
        return str(nvcc)

    def install(self, versions):
        for name, version in versions.items():
            record = self.folder / f"packages/{name.replace('-', '_')}-{version}.dist-info"
            record.mkdir(parents=True)
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.fixture(scope="module")
def backend():
    pytest.importorskip("scikit_build_core.builder.get_requires")
    import horosign_backend

    return horosign_backend


@pytest.fixture
def machine(tmp_path, fake_driver):
    with pytest.MonkeyPatch.context() as patch:
        yield Machine(tmp_path, patch, fake_driver)


def refusal(action=choose):
    with pytest.raises(Refusal, match="set HOROSIGN_CUDA=0") as caught:
        action()
    return str(caught.value)


def test_without_a_driver_nothing_is_fetched_or_demanded(machine):
    assert (horosign_nvcc.requirements(), horosign_nvcc.variables_for_cmake()) == ([], {})
    machine.driver(cuda="")  # A toolkit's stub is no driver.
    assert choose() is None


def test_horosign_cuda_fetches_without_a_driver_and_skips_with_one(machine):
    machine.set(HOROSIGN_CUDA=1)
    assert choose() == Wheels(WHEELS_13_0)
    machine.driver(12080)
    machine.set(HOROSIGN_CUDA=0)
    assert choose() is None
    machine.set(HOROSIGN_CUDA="yes")
    with pytest.raises(SystemExit, match="HOROSIGN_CUDA is 'yes'"):
        choose()


@pytest.mark.parametrize(("cuda", "gpus"), [(13000, "75"), (14010, "70 120"), (13020, "")])
def test_a_driver_without_a_toolkit_gets_the_wheels(machine, cuda, gpus):
    machine.driver(cuda, gpus)
    assert choose() == Wheels(WHEELS_13_0)


def test_the_wheels_suit_the_processor_and_the_c_library(machine):
    machine.driver(13000)
    machine.platform("aarch64", "glibc", "2.42")
    assert choose() == Wheels(WHEELS_13_2)
    for unserved in [("ppc64le", "glibc", "2.36"), ("x86_64", "", "")]:
        machine.platform(*unserved)
        assert "Install a CUDA toolkit" in refusal()


@pytest.mark.parametrize(
    ("cuda", "remedy"),
    [(12080, "install a CUDA 12 toolkit"), (11040, "toolkit of CUDA 11.8"), (10020, "later.\n")],
)
def test_a_driver_that_cannot_run_what_the_wheels_emit_stops_the_install(machine, cuda, remedy):
    machine.driver(cuda)
    assert remedy in refusal() and "Update the driver" in refusal()
    machine.toolkit("13.0")
    assert "is of CUDA 13.0, which a driver for CUDA" in refusal()


@pytest.mark.parametrize(("cuda", "version"), [(13000, "11.8"), (12020, "12.9"), (13000, "13.2")])
def test_a_toolkit_that_the_driver_can_run_is_used_and_must_succeed(machine, cuda, version):
    machine.driver(cuda)
    nvcc = machine.toolkit(version)
    assert horosign_nvcc.requirements() == []
    assert horosign_nvcc.variables_for_cmake() == {"HOROSIGN_CUDA": "1", "CUDACXX": nvcc}


def test_the_first_toolkit_that_suits_the_driver_is_taken(machine):
    machine.driver(12080)
    machine.toolkit("13.0")
    default = machine.toolkit("12.4", home="default")
    assert choose() == Toolkit(default)
    preferred = machine.toolkit("12.6", home="home")
    machine.set(CUDA_HOME=machine.folder / "home")
    assert choose() == Toolkit(preferred)


def test_the_wheels_replace_toolkits_that_cannot_serve_and_the_log_says_why(machine, capsys):
    machine.driver(13000)
    machine.toolkit("11.5")
    refusing = machine.toolkit("12.0", home="default", compiles=False)
    assert choose() == Wheels(WHEELS_13_0)
    said = capsys.readouterr().err
    assert "CUDA 11.5, older than 11.8" in said and f"{refusing} cannot compile" in said
    machine.driver(12080)  # No wheels suit it, so CMake is left to quote the compiler.
    assert choose() == Toolkit(refusing)


def test_an_nvcc_that_is_named_is_never_replaced(machine):
    machine.driver(13000)
    machine.toolkit("13.0")
    machine.set(CUDACXX=machine.folder / "absent")
    assert "absent --version` gives no version" in refusal()
    named = machine.toolkit("14.0", home="named")
    machine.set(CUDACXX=named)
    assert "which a driver for CUDA 13.0 cannot run" in refusal()
    machine.set(HOROSIGN_CUDA=1)
    assert choose() == Toolkit(named)


def test_gpus_that_are_all_too_old_stop_the_install_unless_it_is_for_others(machine):
    machine.driver(13000, gpus="61 70")
    assert "7.5 or later, and the best here has 7.0" in refusal()
    machine.set(HOROSIGN_CUDA=1)
    assert choose() == Wheels(WHEELS_13_0)


def test_the_fetched_nvcc_is_used_only_with_all_of_its_companions(machine):
    machine.driver(13000)
    assert "--no-build-isolation" in refusal(horosign_nvcc.variables_for_cmake)
    machine.install({n: v for n, v in WHEELS_13_0.items() if n != "nvidia-nvvm"})
    assert "nvidia-nvvm==13.0.88" in refusal(horosign_nvcc.variables_for_cmake)
    machine.install({"nvidia-nvvm": "13.0.88"})
    nvcc = str(machine.folder / "packages/nvidia/cu13/bin/nvcc")
    assert horosign_nvcc.variables_for_cmake() == {"HOROSIGN_CUDA": "1", "CUDACXX": nvcc}


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_pip_is_asked_for_the_wheels_and_cmake_is_given_their_nvcc(backend, machine, kind):
    machine.driver(13000)
    machine.install(WHEELS_13_0)
    machine.patch.setattr(backend.build, f"get_requires_for_build_{kind}", lambda _: ["ninja"])
    machine.patch.setattr(backend.build, f"build_{kind}", lambda *_: os.environ["CUDACXX"])
    pins = [f"{name}=={version}" for name, version in WHEELS_13_0.items()]
    assert getattr(backend, f"get_requires_for_build_{kind}")() == ["ninja", *pins]
    assert getattr(backend, f"build_{kind}")("dist").endswith("packages/nvidia/cu13/bin/nvcc")


@pytest.fixture
def reported(monkeypatch, capsys):
    """The status and text of `python -m horosign` where jobs can start and torch sees `gpus`."""

    def run(gpus, *, built=True, failures=(), torch_works=True, hip=None):
        def open_gpu(index):
            if index in failures:
                raise failures[index]

        monkeypatch.setattr(report, "_zeromq_findings", list)
        monkeypatch.setattr(report, "_mpi_findings", list)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_works and gpus > 0)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(_kernels, "cuda_built", lambda: built)
        monkeypatch.setattr(_kernels, "gpu", open_gpu)
        return report.main(needs_mpi=False), " ".join(capsys.readouterr().out.split())

    return run


def test_the_report_needs_the_kernels_only_where_torch_sees_a_gpu(reported):
    assert reported(0, built=False)[0] == 0
    status, said = reported(2)
    assert status == 0 and "[X] cuda:1 has loaded the kernels" in said
    status, said = reported(1, built=False)
    assert status == 1 and "not built remedy install horosign again with `HOROSIGN_CUDA=1" in said


@pytest.mark.parametrize(
    ("trouble", "lines"),
    [
        (
            {"failures": {1: RuntimeError("cannot use cuda:1: it is old; choose another")}},
            "[X] cuda:0 has loaded the kernels [ ] cuda:1 it is old remedy choose another",
        ),
        ({"failures": {0: RuntimeError("out of memory")}}, "out of memory remedy check in"),
        ({"failures": {0: ImportError("no symbol")}}, "no symbol remedy install horosign again"),
        ({"torch_works": False}, "remedy update the driver, or install a torch"),
        ({"hip": "6.4"}, "no kernels for ROCm remedy"),
    ],
)
def test_the_report_fails_with_a_remedy_for_a_gpu_that_cannot_be_used(reported, trouble, lines):
    status, said = reported(2, **trouble)
    assert status == 1 and lines in said and "Jobs can start" not in said


@pytest.mark.skipif(not _kernels.cuda_built(), reason="built without CUDA")
def test_the_real_module_tells_a_driver_that_is_too_old_for_it(fake_driver):
    from horosign import _cuda

    # Loaded without its package, which would import torch.
    script = "import sys; sys.path.append(sys.argv[1]); import _cuda; _cuda.open(0)"
    major = _cuda.RUNTIME_VERSION[0]
    env = {"LD_LIBRARY_PATH": str(fake_driver.parent), "FAKE_DRIVER_CUDA": f"{major - 1}020"}
    done = jobs.run([sys.executable, "-c", script, os.path.dirname(_cuda.__file__)], env=env)
    expected = f"for CUDA {major} or later, and this one is for CUDA {major - 1}.2; update the"
    assert expected in done.stderr
