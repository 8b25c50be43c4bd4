"""LoRA on distilgpt2, by three sites behind routers that reach an S3 server."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest

from support import jobs, minio, namespaces
from support.manual import blocks
from swarm import sites

pytestmark = [pytest.mark.long, pytest.mark.skipif(minio.PROGRAM is None, reason=minio.MISSING)]
EXAMPLE, MODEL = jobs.ROOT / "examples/swarm_lora.py", "distilbert/distilgpt2"
# The best that were tried for each. RATES="6e-3 1.7e-2" tries others.
ALONE, TOGETHER = os.environ.get("RATES", "8.5e-3 1.2e-2").split()


@pytest.fixture
def offline():
    """The hosts have no way out."""
    import huggingface_hub

    jobs.need(namespaces.NFT)
    try:
        huggingface_hub.snapshot_download(
            MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    cache = huggingface_hub.constants.HF_HUB_CACHE
    own = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": cache, "OMP_NUM_THREADS": "1"}
    return {**os.environ, **own, "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}


class Terminal(contextlib.AbstractContextManager):
    def __init__(self, command, folder, variables):
        self._log = folder / f"{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            output = {"stdout": log, "stderr": log, "start_new_session": True}
            self.process = subprocess.Popen(command, cwd=folder, env=variables, **output)

    @property
    def text(self):
        return self._log.read_text()

    def shows(self, pattern):
        deadline = time.monotonic() + 600
        while not re.search(pattern, self.text):
            assert self.process.poll() is None and time.monotonic() < deadline, self.text
            time.sleep(0.1)

    def succeeds(self):
        assert self.process.wait(900) == 0, self.text
        return self.text

    def loss(self):
        return float(re.search(r"held-out loss (\d\.\d+)", self.succeeds())[1])

    def signal(self, number):
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.process.wait()


def assert_one_adapter_that_peft_loads(folders):
    assert len({(own / "adapter_model.safetensors").read_bytes() for own in folders}) == 1
    script = f"""if True:
        import sys, peft
        model = peft.AutoPeftModelForCausalLM.from_pretrained({str(folders[0])!r})
        assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
        assert "horosign" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_three_unequal_sites_come_within_2_percent_of_one_machine(offline, tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(jobs.cluster(4, rate="20mbit", round_trip=0.05))
        server = stack.enter_context(minio.Server(tmp_path, hosts[0]))
        variables = offline | server.variables | {"HOROSIGN_SECRET": "open sesame"}

        def start(number, niceness, *flags):
            """Sites share the cores, and the nicer get less of them."""
            flags = "--out", f"site{number}", "--name", f"site{number}", *flags
            command = ["nice", f"-{niceness}", sys.executable, EXAMPLE, *flags]
            return stack.enter_context(
                Terminal(hosts[number].command(command), tmp_path, variables)
            )

        for host in hosts[1:]:
            sites.accept_nothing(host)
        run = f"{server.url}/run", "--lr", TOGETHER
        fast, killed = start(1, 0, *run), start(2, 2, *run)
        killed.shows(r"(?s)'loss'.*'loss'")
        killed.signal(signal.SIGKILL)
        late, again = start(3, 4, *run), start(2, 2, *run)
        (loss,) = {site.loss() for site in (fast, late, again)}
        for site in (late, again):
            assert re.search(r"has joined the run .* at step [1-9]", site.text), site.text
            assert "'loss'" in site.text, "it came too late to train"
        sent = [host.tx_bytes() / 1e6 for host in hosts]
        status = [sys.executable, "-m", "horosign.swarm", "status", run[0], "--plot", "run.png"]
        print(Terminal(hosts[0].command(status), tmp_path, variables).succeeds())
        # Each site's batch is 2. One machine gets that, or twice as much.
        flags = [("--lr", ALONE, "--batch-size", size, "--out", f"alone{size}") for size in "24"]
        same_batch, double_batch = (own.loss() for own in [start(0, 0, *own) for own in flags])
    print(f"held-out loss {loss}, alone {same_batch} and {double_batch}; MB sent: {sent}")
    assert_one_adapter_that_peft_loads([tmp_path / f"site{number}" for number in (1, 2, 3)])
    assert sum(sent) < 100  # The base model has 328 MB.
    assert loss < 1.02 * double_batch
    assert loss < 1.02 * same_batch


def test_the_guide_pools_three_machines(offline, tmp_path):
    _install, cloud, keys, serve, script, start, watch = blocks("guides/unequal-machines.md")
    variables = offline | {"PATH": f"{os.path.dirname(minio.PROGRAM)}:{offline['PATH']}"}
    variables["HOME"] = str(tmp_path)
    # No cloud can be reached, so only its file is made.
    subprocess.run(cloud.command(), cwd=tmp_path, check=True, timeout=60)
    assert re.search(r"HOROSIGN_SECRET=\w{64}\n", (tmp_path / "swarm.env").read_text())
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(jobs.cluster(3, rate="20mbit", round_trip=0.05))
        folders = [tmp_path / host.name for host in hosts]

        def run(number, block):
            command = hosts[number].command(block.command())
            return stack.enter_context(Terminal(command, folders[number], variables))

        for number, (host, folder) in enumerate(zip(hosts, folders, strict=True)):
            host.shell(f"ip address add 10.0.0.{number + 1}/24 dev {namespaces.INTERFACE}")
            folder.mkdir()
            script.save(folder)
        run(0, keys).succeeds()
        run(0, serve).shows("API: ")
        for host, folder in zip(hosts[1:], folders[1:], strict=True):
            sites.accept_nothing(host)
            host.shell(shlex.join(["cp", str(folders[0] / "swarm.env"), str(folder)]))
        watcher, tuners = run(1, watch), [run(number, start) for number in range(3)]
        tuners[2].shows("'loss'")
        tuners[2].signal(signal.SIGINT)
        began = time.monotonic()
        watcher.shows("left: it got Ctrl-C")
        print(f"The site had left after {time.monotonic() - began:.1f} s.")
        tuners[2] = run(2, start)
        (loss,) = {tuner.loss() for tuner in tuners}
        assert "The run has finished" in watcher.succeeds()
        print(tuners[1].text, watcher.text[-1500:])
    assert loss < 4.5 and (folders[1] / "run.png").exists()
    assert_one_adapter_that_peft_loads([folder / "adapter" for folder in folders])
