"""The guides' scripts and commands run as printed.

Each test unpacks all of its page's blocks, so that none can be added unseen. The commands that
install are left to `make check-install`.
"""

import re
import shlex

import pytest

from support import jobs, namespaces
from support.manual import blocks

# The guides are about the CPU here, and two ranks need two GPUs or none.
QUICK = {"PYTHONPATH": str(jobs.PRELOAD), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
QUICK |= jobs.NO_SEARCH


def follow(block, folder):
    done = jobs.run(block.command(), cwd=folder, env=QUICK, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def held_out_loss(output):
    first, second = re.findall(r"held-out loss (\d\.\d{4})", output)
    assert first == second, output
    return float(first)


@pytest.fixture
def machines(hosts):
    """Two hosts with the guides' addresses."""
    for number, host in enumerate(hosts, 1):
        host.shell(f"ip address add 10.0.0.{number}/24 dev {namespaces.INTERFACE}")
    return hosts


@pytest.mark.parametrize("votes", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_script_comes_from_horovod(votes, tmp_path):
    jobs.need("mpirun")
    _install, script, start, change = blocks("guides/from-horovod.md")
    path = script.save(tmp_path)
    if votes:
        old, new = (line[1:] for line in change.text.splitlines())
        path.write_text(script.text.replace(old, new))
    results = re.findall(r"loss ([\d.]+), (\d+) bytes sent", follow(start, tmp_path))
    assert len(results) == 2
    for loss, sent in results:
        assert float(loss) < 0.05
        assert int(sent) < 200_000 if votes else int(sent) > 800_000


def test_muon_pre_trains(tmp_path):
    script, start = blocks("guides/muon.md")
    script.save(tmp_path)
    assert held_out_loss(follow(start, tmp_path)) < 3


@pytest.mark.long
def test_two_machines_fine_tune_and_resume(machines, tmp_path):
    import huggingface_hub

    jobs.need(namespaces.NFT)
    _install, script, secret, *starts = blocks("guides/two-machines.md")
    name = re.search(r'name = "(.*)"', script.text)[1]
    try:  # The hosts have no way out.
        huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    variables = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", **QUICK}
    variables["HF_HUB_CACHE"] = huggingface_hub.constants.HF_HUB_CACHE
    assert jobs.run(secret.command(), env=variables).returncode == 0
    machines.follow_the_manual()

    def run(flag):
        commands = []
        for host, start in zip(machines, starts, strict=True):
            (folder := tmp_path / host.name).mkdir(exist_ok=True)
            script.save(folder)
            text = f"cd {shlex.quote(str(folder))}\n{start.text.rstrip()} {flag}"
            commands.append(host.command(["bash", "-ec", text]))
        output = jobs.run_together(commands, tmp_path, env=variables)
        for log in tmp_path.glob("*.log"):
            log.unlink()
        print(output)
        return output

    output = run("")
    assert held_out_loss(output) < 3.8 and re.search(r"horosign/ranks': '?2", output), output
    assert (tmp_path / "host0/tuned/model.safetensors").exists()
    assert held_out_loss(run("--resume")) == held_out_loss(output)
    assert machines.blocked() == 0


@pytest.mark.long
def test_the_installation_is_checked_and_the_link_is_measured(machines, tmp_path):
    check, measure = blocks("guides/troubleshooting.md")
    assert "torchrun" in follow(check, tmp_path).splitlines()[-1]
    variables = QUICK | machines.follow_the_manual()
    texts = measure.text, measure.text.replace("--node-rank 0", "--node-rank 1")
    commands = [h.command(["bash", "-ec", t]) for h, t in zip(machines, texts, strict=True)]
    output = jobs.run_together(commands, tmp_path, env=variables)
    assert "DDP" in output and "Local" in output, output


def test_the_references_snippets_run(job):
    def snippet(page, index=0):
        return blocks(f"reference/{page}.md")[index].text

    given = """
from torch.utils.data import DataLoader
model, loss_fn, epochs = torch.nn.Linear(4, 1), torch.nn.MSELoss(), 2
dataset = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
loader = DataLoader(dataset, 16)
def train_step(x, y):
    optimizer.zero_grad()
    loss_fn(model(x), y).backward()
    optimizer.step()
def train_one_epoch():
    train_step(*dataset[:8])
validate = print
"""
    parts = [given, snippet("training"), "loss = loss_fn(model(x), y)", snippet("training", 1)]
    parts += ["scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)"]
    parts += [snippet("checkpoints"), snippet("checkpoints"), "assert start == 2"]
    parts += [snippet("checkpoints", 1), snippet("schedules"), snippet("api", 2)]
    parts += ["stacks, kernels = [torch.ones(2, 4, 4)], [torch.ones(2, 4, 3)]"]
    parts += [snippet("optimizers", 1)]
    parts += [snippet("optimizers", 2), "optimizer = hs.DistributedOptimizer(optimizer)"]
    parts += [snippet("failures")]
    for rank in job.ranks("\n".join(parts), 3):
        rank.succeeds()
