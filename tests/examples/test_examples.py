"""The examples run, and their loaders read users' files or say what is wrong with them."""

import gzip
import importlib
import math
import re
import struct

import pytest
import torch

from support import jobs

EXAMPLES = jobs.ROOT / "examples"
PARAGRAPHS = [
    f"Paragraph {n} opens here,\n\tand closes with a naïve line of its own." for n in range(30)
]
TEXT = "\n\n".join(PARAGRAPHS) + "\n"

COMMANDS = {
    "language model": "language_model.py --steps 40 --batch-size 4 --comm-info",
    "own text": "language_model.py --steps 20 --batch-size 4 --optimizer adamw --text text.txt",
    "local": "language_model.py --steps 40 --batch-size 4 --optimizer muon --local 4 --outer-lr 0.8"
    " --outer-momentum 0.6",
    "local gan": "gan.py --steps 30 --optimizer adamw --local 2 --bits 32",
    "sign muon": "fashion_mnist.py --steps 30 --data . --optimizer signmuon",
    "fashion": "fashion_mnist.py --steps 60",
    "custom rule": "custom_rule.py --steps 30 --data .",
    "byzantine": "byzantine.py --steps 30 --data . --faults scale",
    "gan": "gan.py --steps 30",
}
# One job runs them all, each as a main program, since starting torch costs more than they do.
DRIVER = """
    import runpy, sys
    import horosign as hs

    sys.path.insert(0, {folder!r})
    for name, command in {commands!r}.items():
        sys.argv = command.split()
        hs.init()
        if hs.rank() == 0:
            print("=====", name, flush=True)
        runpy.run_path(f"{{sys.path[0]}}/{{sys.argv[0]}}", run_name="__main__")
        hs.shutdown()
"""


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


language_model, fashion_mnist = example("language_model"), example("fashion_mnist")
HAS_DATA = fashion_mnist.DATA.is_dir()


def idx(values):
    header = bytes([0, 0, 8, values.dim()]) + struct.pack(f">{values.dim()}I", *values.shape)
    return header + values.to(torch.uint8).numpy().tobytes()


def write_pictures(folder):
    """Pictures in which the row that is lit gives the label. The test set is compressed."""
    labels = torch.arange(40) % 10
    images = torch.zeros(40, 28, 28)
    images[torch.arange(40), labels] = 255
    for name, values in (("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)):
        (folder / f"train-{name}").write_bytes(idx(values))
        (folder / f"t10k-{name}.gz").write_bytes(gzip.compress(idx(values)))
    return torch.cat([images.flatten(1), labels[:, None]], dim=1).to(torch.uint8)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    write_pictures(folder)
    (folder / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    commands = {name: line for name, line in COMMANDS.items() if HAS_DATA or name != "fashion"}
    script = DRIVER.format(folder=str(EXAMPLES), commands=commands)
    job = jobs.run_script(script, 2, python=jobs.with_torch(), cwd=folder, timeout=400)
    assert job.returncode == 0, job.stdout + job.stderr
    sections = re.sub(r"(?m)^\[0\] ?", "", job.stdout).split("===== ")[1:]
    return dict(section.strip().split("\n", 1) for section in sections)


def last_line(output, result):
    """The numbers in `result`, and then how many times fewer bytes were sent."""
    match = re.fullmatch(
        rf"{result}; 2 replicas bit-identical; "
        r"rank 0 sent [\d.]+ MB, fp32 allreduce sends [\d.]+ MB \(([\d.]+)x\)",
        output.splitlines()[-1],
    )
    assert match, output
    return [float(number) for number in match.groups()]


def test_the_language_model_learns_on_a_thirtieth_of_the_bytes(outputs):
    loss, saving = last_line(outputs["language model"], r"held-out loss ([\d.]+) nats per byte")
    assert loss < 3.2  # Guessing gives 5.5.
    assert 29 < saving <= 32


def test_local_steps_learn_on_far_fewer_bytes(outputs):
    loss, saving = last_line(outputs["local"], r"held-out loss ([\d.]+) nats per byte")
    assert loss < 3.2
    # Forty steps of 32 bits become ten ballots of 1.25 bits and a flush of four.
    assert 70 < saving <= 40 * 32 / (10 * 1.25 + 4)
    *_, saving = last_line(outputs["local gan"], r"\d of 8 modes found, \d+% of points on one")
    assert 1.7 < saving <= 2


def test_sign_muon_learns_at_one_bit_a_parameter(outputs):
    accuracy, saving = last_line(outputs["sign muon"], r"test accuracy ([\d.]+)%")
    assert accuracy == 100
    assert 29 < saving <= 32


def test_comm_info_gives_the_bytes_for_each_item(outputs):
    step, item = re.findall(r"per (?:step|item) +(\S+) MB", outputs["language model"])
    assert float(item) == pytest.approx(float(step) / 4, rel=0.01)


def test_the_language_model_learns_a_users_text_by_averaging(outputs):
    loss, saving = last_line(outputs["own text"], r"held-out loss ([\d.]+) nats per byte")
    assert loss < math.log(len(set(TEXT.encode())))
    assert saving == 1


@pytest.mark.skipif(not HAS_DATA, reason="needs Debian's dataset-fashion-mnist")
def test_the_classifier_learns_fashion_mnist(outputs):
    accuracy, saving = last_line(outputs["fashion"], r"test accuracy ([\d.]+)%")
    assert accuracy > 70
    assert 29 < saving <= 32


def test_a_rule_in_python_learns_at_one_bit_a_parameter(outputs):
    accuracy, saving = last_line(outputs["custom rule"], r"test accuracy ([\d.]+)%")
    assert accuracy == 100
    assert 29 < saving <= 32


def test_a_rank_that_scales_its_gradients_does_no_harm(outputs):
    accuracy, _ = last_line(outputs["byzantine"], r"test accuracy ([\d.]+)% with 1 bad rank\(s\)")
    assert accuracy == 100
    assert re.findall(r"rank \d \((\w+)\) agreed", outputs["byzantine"]) == ["honest", "scale"]


def test_both_networks_of_the_gan_vote_once_a_step(outputs):
    *_, saving = last_line(outputs["gan"], r"\d of 8 modes found, \d+% of points on one")
    assert 25 < saving <= 32


@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        "\n\n" + TEXT.replace("\n\n", "\n \t\n\n") + "\n",
        TEXT + "\n" + TEXT,
    ],
    ids=["clean", "crlf", "byte-order mark", "blank lines", "repeats"],
)
def test_every_tenth_paragraph_is_held_out_however_the_file_was_saved(tmp_path, saved):
    (tmp_path / "text").write_bytes(saved.encode())
    train, held_out = language_model.split(tmp_path / "text")
    assert held_out == "\n\n".join(PARAGRAPHS[n] for n in (9, 19, 29))
    assert train == "\n\n".join(text for n, text in enumerate(PARAGRAPHS) if n % 10 != 9)


def test_a_text_without_blank_lines_has_lines_held_out(tmp_path):
    (tmp_path / "text").write_text("\n".join(f"line {n}" for n in range(20)))
    assert language_model.split(tmp_path / "text")[1] == "line 9\nline 19"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"one line", "too short: holding out a tenth"),
        ("\n".join("abcdefghijkl").encode(), "too short: .* need 65 tokens"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "blank", "one line", "short lines", "latin-1", "utf-16"],
)
def test_an_unusable_text_is_refused_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"mine\.txt.*{cause}"):
        language_model.load(tmp_path / "mine.txt")


@torch.no_grad()
def test_the_language_model_cannot_see_what_it_must_predict():
    model, tokens = language_model.Transformer(), torch.arange(64)[None]
    before, after = model(tokens)[0], model(tokens.where(tokens < 40, 200))[0]
    assert torch.equal(before[:40], after[:40])
    assert not torch.equal(before[40], after[40])


def test_idx_files_are_read_plain_or_compressed(tmp_path):
    expected = write_pictures(tmp_path)
    train, test = fashion_mnist.load(tmp_path)
    assert torch.equal(train, expected)
    assert torch.equal(test, expected)


IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PACKED = "t10k-labels-idx1-ubyte.gz"
BAD_FILES = {
    "missing": (IMAGES, None, "has neither .* install Debian's dataset-fashion-mnist"),
    "empty": (IMAGES, b"", "not an IDX file"),
    "labels for images": (IMAGES, idx(torch.zeros(40)), "not an IDX file"),
    "other size": (IMAGES, idx(torch.zeros(40, 8, 8)), r"shape \(8, 8\)"),
    "no items": (IMAGES, idx(torch.zeros(0, 28, 28)), "has 0 items"),
    "cut short": (LABELS, idx(torch.zeros(40))[:-1], "has 39 of 40 values"),
    "too few labels": (LABELS, idx(torch.zeros(39)), "40 train images but 39 labels"),
    "unknown label": (LABELS, idx(torch.full((40,), 10)), "label 10; labels run from 0 to 9"),
    "web page": (PACKED, b"<html>", "cannot read .* Not a gzipped file"),
    "half a download": (PACKED, gzip.compress(bytes(range(256)))[:99], "cannot read .* ended"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_idx_file_is_refused_with_the_cause(tmp_path, fault):
    name, content, cause = BAD_FILES[fault]
    write_pictures(tmp_path)
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        fashion_mnist.load(tmp_path)
