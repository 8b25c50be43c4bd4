"""`status`, its `--watch` and its `--plot`, on logs that the tests write by the run's rules."""

import asyncio
import fcntl
import itertools
import math
import os
import pty
import re
import select
import signal
import struct
import termios
from dataclasses import replace

import numpy as np
import pytest

from horosign._swarm import plot, rules, tables, watch
from horosign._swarm.history import History
from horosign._swarm.layout import Tensor
from horosign._swarm.records import Ballot, Former, Member, Message, Report, Verdict
from horosign._swarm.run import Description, Run
from horosign._swarm.status import Status
from horosign._swarm.store import Store
from support import forks

PATIENCE, SAMPLES = 30, 1000
ODD_NAME = "_a $x^$ \x1b[2J ノート"


class Log:
    """A run in a folder. Each of its turns takes a second."""

    def __init__(self, folder):
        description = Description([Tensor("w", [256], "float32")], [], {}, [], 1.0, PATIENCE)
        founding = Run.found(Store(folder, False), "", description, np.zeros(256, np.float32))
        self.run, _ = asyncio.run(founding)
        self.head = asyncio.run(self.run.head())

    def turn(self, inbox):
        draft = rules.read(self.head, inbox, 1.0, 0, self.run.limits)
        self.head = asyncio.run(self.run.propose(rules.decide(draft, 1.0, self.run.limits)))

    def join(self, name):
        self.turn({self.head.next_site: [Message(name=name)]})

    def train(self, sites, turns=1, loss=0.5):
        for _ in range(turns):
            report = Report("training", self.head.turn, speed=10.0, data=[SAMPLES, 1], loss=loss)
            ballot = Ballot(self.head.due, 0, 0.0)
            self.turn({site: [Message(report, ballot=ballot)] for site in sites})

    def finish(self):
        last = Message(Report("finished", data=[SAMPLES, 1]), done=[[0, SAMPLES]])
        self.turn({site: [last] for site in self.head.sites})

    def status(self):
        return Status(self.head, 0.0, PATIENCE)

    def history(self):
        history = History(asyncio.run(Run.open(self.run.store, "")))
        asyncio.run(history.update(self.head))
        return history


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "run")


def test_the_table_has_the_loss_and_no_escape_code(log):
    log.join(ODD_NAME), log.join("new")
    log.train([0], loss=2.5)
    heading, first, second = log.status().lines()[-3:]
    assert re.search(r"\?\[2J ノート +2\.500 +10\.0 +100% .* training", first)
    assert re.search(r"new +0\.0 +0% .* resting", second)
    assert len({tables.columns(own.rpartition(" ")[0]) for own in (heading, first, second)}) == 1


@pytest.mark.parametrize("width", [1, 20, 45, 80, 200])
def test_the_table_fits_any_screen_and_keeps_the_living(log, width):
    for name in ("gone", ODD_NAME * 3, "alive"):
        log.join(name)
    log.turn({0: [Message(leaves="it had a long reason " * 5)]})
    log.train([1, 2])
    assert max(map(tables.columns, log.status().lines(width))) <= width
    if width == 200:
        assert log.status().lines(width, 24)[-1].split()[:3] == ["2", "alive", "0.5000"]
        short = "\n".join(log.status().lines(width, 4))
        assert short.count("\n") == 3 and "2 more site(s)" in short and "gone" not in short


class LongRun:
    """A million turns, in the middle of which 40 sites stay for three turns each."""

    TURNS = 1_000_000

    def __init__(self):
        self.stays = [(1, math.inf)] + [(500_100 + 10 * n, 500_103 + 10 * n) for n in range(40)]
        self.reads = self.at_once = self.most_at_once = 0

    async def verdict(self, turn):
        self.reads, self.at_once = self.reads + 1, self.at_once + 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        await asyncio.sleep(0)
        self.at_once -= 1
        come = [(n, start, end) for n, (start, end) in enumerate(self.stays) if start <= turn]
        sites = {n: Member(f"s{n}", start, turn) for n, start, end in come if turn < end}
        former = [Former(n, f"s{n}", "left", "", end, 0, 0) for n, _, end in come if end <= turn]
        own = {"sites": sites, "next_site": len(come), "former": former[-16:]}
        return Verdict("", [], turn, clock=turn, **own) if turn <= self.TURNS else None

    past_verdict = verdict


def test_a_sample_of_a_million_verdicts_misses_no_site():
    run = LongRun()
    history, head = History(run), asyncio.run(run.verdict(run.TURNS))
    asyncio.run(history.update(head))
    found = [(own.joined, own.heard, own.cause) for _, own in sorted(history.stays.items())]
    assert found == [(1, run.TURNS, None)] + [(*own, "left") for own in run.stays[1:]]
    assert run.reads < 1300 and run.most_at_once > 8
    run.reads = 0
    asyncio.run(history.update(replace(head, turn=head.turn + 5)))
    assert run.reads == 0


@pytest.mark.parametrize("behind", [0, 1, 2, 7, 8, 54321])
def test_a_watch_finds_the_newest_verdict_in_few_requests(behind):
    run = LongRun()
    known = asyncio.run(run.verdict(run.TURNS - behind))
    assert asyncio.run(watch.newest(run, known)).turn == run.TURNS and run.reads < 35


def test_a_site_that_returns_is_one_machine_with_a_gap_and_namesakes_are_two(log):
    log.join(ODD_NAME), log.join("twin"), log.join("twin")
    log.train([0, 1, 2], 3)
    log.train([1, 2], 4)
    log.join(ODD_NAME)  # Before the run has given up on its first self.
    log.train([1, 2, 3], PATIENCE)
    figure = plot.draw(log.history(), log.status())
    labels = [text.get_text() for text in figure.legends[0].get_texts()][:3]
    assert labels == ["_a $x^$ ?[2J ノート (sites 0, 3)", "twin (site 1)", "twin (site 2)"]
    loss, speed, presence = figure.axes
    for axes, value in ((loss, 0.5), (speed, 10.0)):
        points = axes.lines[0].get_xydata()
        assert points[points[:, 1] == value, 0].tolist() == [4, 5, 6, *range(12, 42)]
        assert np.isnan(points[points[:, 0].tolist().index(6) + 1, 1])
    np.testing.assert_equal(presence.lines[0].get_xdata(), [1, 6, np.nan, 11, 41, np.nan])


def test_a_run_with_no_site_or_no_finite_loss_or_a_lost_verdict_is_drawn(log, tmp_path):
    assert plot.draw(log.history(), log.status()).axes[0].texts
    log.join(ODD_NAME)
    log.train([0], 2, loss=None), log.train([0], 3, loss=math.inf)
    (tmp_path / "run/verdicts/0000000002").write_bytes(b"damaged")
    history = log.history()
    assert history.lost == {2}
    plot.write(history, log.status(), tmp_path / "run.SVG")
    assert "No site has reported a loss" in (tmp_path / "run.SVG").read_text()


def test_a_plot_that_cannot_be_written_is_refused_before_the_store_is_asked(job):
    assert "ends in .png, .svg or .pdf" in job.command("status", "typo", "--plot", "a.gif").fails()
    assert "a folder that exists" in job.command("status", "typo", "--plot", "no/a.png").fails()
    without = job.start("""
        import horosign.swarm
        sys.modules["matplotlib"], sys.argv[1:] = None, ["status", "typo", "--plot", "a.png"]
        horosign.swarm.main()
    """)
    assert "pip install matplotlib" in without.fails()


def test_a_piped_watch_waits_outlasts_an_outage_and_ends_with_the_run(job):
    command = job.start("""
        import horosign.swarm
        horosign._swarm.watch._RETRY_SECONDS = 0.05
        sys.argv[1:] = "status run --watch --interval 0.02 --plot run.png".split()
        horosign.swarm.main()
    """)
    command.says("There is no run in 'run' yet")
    log = Log(job.folder / "run")
    log.join(ODD_NAME), log.train([0], loss=0.25)
    command.says("0.2500")
    forks.until((picture := job.folder / "run.png").exists)
    before = picture.read_bytes()

    # A link to itself fails every request, as a file server that is away does.
    (job.folder / "run").rename(job.folder / "away")
    (job.folder / "run").symlink_to("run")
    command.says("Waiting for the store 'run'")
    (job.folder / "run").unlink()
    (job.folder / "away").rename(job.folder / "run")
    log.finish()
    out = command.succeeds()
    assert "has finished" in out and "\x1b" not in out and command.err == ""
    shown = [re.sub(r"^\S+ \S+ |\d+ s ago", "", own) for own in re.split(r"\n(?=\d{4}-)", out)]
    assert all(one != other for one, other in itertools.pairwise(shown))
    assert before.startswith(b"\x89PNG") and picture.read_bytes() != before
    assert not list(job.folder.glob(".*partial"))


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGTERM])
def test_a_watch_redraws_a_small_terminal_and_leaves_it_quietly(job, log, end):
    for number in range(6):
        log.join(f"site{number}")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 7, 50, 0, 0))
    source = f"""
        import horosign.swarm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout, sys.argv[1:] = open({os.ttyname(theirs)!r}, "w"), ["status", "run", "--watch"]
        horosign.swarm.main()
    """
    command, seen = job.start(source, TERM="xterm"), bytearray()

    def has_shown(text, times=1):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 1 << 16))
        return seen.count(text) >= times

    try:
        forks.until(lambda: has_shown(b"more site(s)", 2), lambda: command.err)
        command.signal(end)
        assert command.wait() == 128 + end and command.err == ""
        forks.until(lambda: has_shown(b"site5"))
    finally:
        os.close(ours), os.close(theirs)
    live, last = seen.decode().split("\x1b[?1049l")
    for frame in live.split("\x1b[H")[1:]:
        lines = re.sub(r"\x1b\[\d*[JK]", "", frame).splitlines()
        assert len(lines) < 7 and max(map(len, lines)) <= 50
    assert "site0" in last and "site5" in last
