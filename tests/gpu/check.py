"""`make gpu-check`: builds horosign offline beside the installed torch, and checks it on a GPU."""

import argparse
import os
import re
import shlex
import shutil
import sys
import time
from pathlib import Path

from gpu.steps import install, runner
from gpu.steps.install import BIN, PYTHON, ROOT, WORK
from gpu.steps.report import Report
from gpu.steps.runner import Step

PARTS = ("1", "jobs", "training", "sizes", "sanitizer")
# With the runner's grace, a part ends within nine minutes.
PART_SECONDS = 510
BENCHMARK_SECONDS = 90
# torch.distributed would wait ten minutes for a collective that hangs.
JOB_SECONDS = 240
PYTEST = [PYTHON, "-m", "pytest", "-v", "--no-summary", "-p", "no:cacheprovider", "-m", ""]
PYTEST += ["-p", "gpu.steps.failures_at_once"]
SANITIZER = "compute-sanitizer --error-exitcode 1 --log-file /dev/stderr"
# NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
AS_HOSTS = ["env", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "sh", "-c"]
AS_HOSTS += ['export NCCL_HOSTID="rank-$OMPI_COMM_WORLD_RANK-$PMI_RANK-$RANK"; exec "$@"', "sh"]
TESTS = ROOT / "tests"
COLLECTIVES = [
    TESTS / f"collectives/test_{name}.py" for name in ("vote", "collectives", "matching")
]
LOCAL_AND_MUON = [TESTS / "training/local/test_local.py", TESTS / "optim/test_sign_muon.py"]
# Only these files are collected, because others import what a machine with a GPU may lack.
RANKS = [path for path in sorted(TESTS.rglob("test_*.py")) if "mark.ranks" in path.read_text()]
HALVES = {
    "collectives": COLLECTIVES,
    "training": ["-m", "ranks", *(path for path in RANKS if path not in COLLECTIVES)],
}


def parts(device, gpus, keyword):
    """The steps of each part, the most telling first."""
    on_gpu = device == "cuda"
    transports = ("nccl", "mpi") if on_gpu else ("mpi",)  # On the CPU they are one and the same.

    def tests(name, arguments, *words, **variables):
        selection = " and ".join(f"({word})" for word in (*words, keyword) if word)
        return Step(name, [*PYTEST, *arguments, "-k", selection], variables)

    def wrapper(size):
        return AS_HOSTS if size > gpus else []

    def ranks(half, size, transports=transports):
        return [
            tests(
                f"{half}-{size}-{transport}",
                HALVES[half],
                f"np{size}",
                HOROSIGN_GPU_TRANSPORT=transport,
                HOROSIGN_TEST_RANK_WRAPPER=shlex.join(wrapper(size)),
            )
            for transport in transports
        ]

    def job(name, test, **variables):
        command = [*PYTEST, "-s", f"{TESTS}/gpu/test_gpu_jobs.py::test_{test}"]
        return Step(name, command, variables, JOB_SECONDS)

    def example(name, launch, **variables):
        return job(name, f"the_language_model_learns[{launch}]", **variables)

    speed = [PYTHON, ROOT / "benchmarks", "kernel-speed", "--device", device]
    speed += [] if on_gpu else ["--numel", 64_000, "--repeats", 1]
    kernels = [TESTS / "kernels"], "cuda and not on-host" if on_gpu else "portable"
    module = tests("module", [TESTS / "install/test_cuda_build.py"], "opened_once")
    sanitizer = tests("compute-sanitizer", *kernels, HOROSIGN_TEST_CUDA_WRAPPER=SANITIZER)
    nccl = {"HOROSIGN_GPU_TRANSPORT": "nccl"}
    return {
        "1": [
            # First, because later it would have to wait for the slowest step before it.
            Step("benchmark", speed, seconds=BENCHMARK_SECONDS, is_alone=True),
            *(example(f"example-2-{t}", "mpi", HOROSIGN_GPU_TRANSPORT=t) for t in transports),
            tests("kernels", *kernels),
            example("torchrun-1+1", "two-hosts"),
            job("trainer-1+1", "trainer_learns_and_resumes[1+1]"),
            job("hosts-2+2", "hosts_vote[2+2]"),
            job("fsdp-2+2", "shards_train_as_whole_replicas[2+2]"),
            tests("local-muon-3", LOCAL_AND_MUON, "zmq3"),
            *ranks("collectives", 3),
            tests("muon", [TESTS / "optim/test_muon.py"]),
            tests("signs", [TESTS / "optim/test_signs.py"]),
            *[module] * on_gpu,
        ],
        "jobs": [
            job("fsdp-1+1", "shards_train_as_whole_replicas[1+1]"),
            job("fsdp-example-2+2", "the_sharded_example_learns"),
            example("torchrun-2", "one-host"),
            example("torchrun-2-nccl", "one-host", **nccl),
            job("hosts-2-nccl", "hosts_vote[2]", **nccl),
            *[job("trainer-2", "trainer_learns_and_resumes[2]")] * (gpus != 1),
        ],
        "training": [*ranks("training", 3), *ranks("training", 1, ["mpi"])],
        "sizes": [
            *ranks("training", 2),
            *ranks("collectives", 2),
            *ranks("collectives", 1, ["mpi"]),
        ],
        "sanitizer": [sanitizer] * on_gpu,
    }


def machine(device, sanitizes):
    """Its description and its number of GPUs. Refuses at once one on which no check can run."""
    try:
        import torch
    except ImportError:
        sys.exit(f"gpu-check: {sys.executable} has no torch; name a Python that has in GPU_PYTHON")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"gpu-check: torch {torch.__version__} finds no GPU here. Run this on a machine with "
            "an NVIDIA GPU and a CUDA build of torch; `make test` checks all that needs none"
        )
    tools = ["cmake", "ninja"]
    if device == "cuda":
        tools += ["nvcc", *["compute-sanitizer"] * sanitizes]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        sys.exit(f"gpu-check: put {' and '.join(missing)} on PATH")
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(gpus))
    return f"torch {torch.__version__} of {sys.executable} on {names or 'the CPU'}", gpus


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries this script itself")
    add("--kit", type=Path, required=True, help="the wheels that `make gpu-kit` gathered")
    add("--out", type=Path, required=True, help="the folder for the logs and the summary")
    add("--parts", nargs="*", choices=(*PARTS, "all"), help="default: 1")
    add("--only", default="", metavar="PATTERN", help="run the steps whose names match")
    add("-k", default="", metavar="EXPRESSION", help="run the tests that match, as in pytest")
    add("--limit", type=float, default=PART_SECONDS, metavar="SECONDS", help="for each part")
    return parser.parse_args()


def main():
    options = read_options()
    deadline = time.monotonic() + options.limit  # The first part's, which the build shares.
    asked = options.parts or ["1"]
    asked = PARTS if "all" in asked else asked
    heading, gpus = machine(options.device, "sanitizer" in asked)
    chosen = {
        part: [step for step in steps if re.search(options.only, step.name)]
        for part, steps in parts(options.device, gpus, options.k).items()
        if part in asked
    }
    names = [step.name for steps in chosen.values() for step in steps]
    if not names:
        sys.exit(f"gpu-check: these parts have no such step on {options.device}")
    print(heading, flush=True)
    report = Report(options.out.resolve(), heading, ["build", *names])
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    os.environ.update(
        PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
        PYTHONUNBUFFERED="1",
        HOROSIGN_TEST_DEVICE=options.device,
        HOROSIGN_TIMEOUT_SECONDS="60",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        OMP_NUM_THREADS="1",
    )
    WORK.mkdir(parents=True, exist_ok=True)

    def run(log, steps):
        report.begin_log(log)
        at_once = max(1, (os.cpu_count() or 1) // 4)
        # In the checkout, Python would import a horosign that is not built.
        runner.run(steps, report, cwd=WORK, deadline=deadline, at_once=at_once)

    build = [sys.executable, "-m", install.__name__, options.device, options.kit.resolve()]
    run("build", [Step("build", build)])
    for part, steps in chosen.items():
        if steps and report.has_passed(["build"]):
            run(f"part-{part}", steps)
            deadline = time.monotonic() + options.limit
    print(f"\n{report.summary()}\nThe logs and this summary are in {report.folder}")
    sys.exit(0 if report.has_passed(names) else "gpu-check: failed")


if __name__ == "__main__":
    main()
