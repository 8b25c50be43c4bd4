"""The plugin of a pytest that is no rank: it lists the ranks' tests and has jobs run them."""

import mpi4py
import pytest

from support.jobs import need
from support.rank_jobs.job import Broken, Job
from support.rank_jobs.kinds import KINDS, is_long, runs_at


class RankTest(pytest.Item):
    """Stands for the test `original` on all ranks of a job of one kind."""

    def __init__(self, *, original, kind, jobs, **arguments):
        super().__init__(**arguments)
        self.original, self.kind, self._jobs = original, kind, jobs
        # The ranks judge an xfail. Here it would excuse a crash too.
        self.own_markers += [mark for mark in original.own_markers if mark.name != "xfail"]
        self.add_marker(pytest.mark.xdist_group(kind.name))
        if is_long(original, kind):
            self.add_marker("long")

    def reportinfo(self):
        return *self.original.reportinfo()[:2], self.name

    def setup(self):
        need(self.kind.python)
        self._jobs.start(self)

    def runtest(self):
        outcome, reason = self._jobs.run(self)
        if outcome != "passed":
            {"skipped": pytest.skip, "xfailed": pytest.xfail}[outcome](reason)


class Outside:
    """Keeps one job at a time, for as long as its tests pass and the next is of its kind."""

    def __init__(self):
        self._job = None
        self._cannot_start = {}  # Why, by the kind's name. One try is enough for all its tests.
        # Collecting imports mpi4py.MPI, which would make this process a job of its own.
        mpi4py.rc.initialize = False

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self):
        made = yield
        if not isinstance(made, list):
            return made
        return [test for original in made for test in self._for_each_kind(original)]

    def _for_each_kind(self, original):
        mark = original.get_closest_marker("ranks")
        if mark is None:
            yield original
            return
        if unknown := set(mark.args) - {kind.size for kind in KINDS}:
            pytest.fail(f"{original.name}: no kind of job has {min(unknown)} ranks", pytrace=False)
        function, bracket, parameters = original.name.partition("[")
        for kind in KINDS:
            is_left = any(runs_at(original, size) for size in kind.leaves_to)
            if runs_at(original, kind.size) and not is_left:
                name = f"{function}[{kind.name}{f'-{parameters}' if bracket else ']'}"
                # Without an id that it has to parse, pytest 9.2 loses the test under --lf.
                names = {"name": name, "nodeid": f"{original.parent.nodeid}::{name}"}
                yield RankTest.from_parent(
                    original.parent, original=original, kind=kind, jobs=self, **names
                )

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """The tests of a kind follow each other, so that one job serves them all."""
        items.sort(key=lambda item: KINDS.index(item.kind) if isinstance(item, RankTest) else -1)

    def start(self, test):
        if self._job is None and test.kind.name not in self._cannot_start:
            self._job = Job(test.kind, _arguments(test), test.config.invocation_params.dir)
            try:
                self._job.connect()
            except Broken as error:
                self._cannot_start[test.kind.name] = str(error)
                self._close()
        if self._job is None:
            pytest.fail(self._cannot_start[test.kind.name], pytrace=False)

    def run(self, test):
        return self._attempt(test, "call", lambda: self._job.run(test.original.nodeid))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item, nextitem):
        yield
        if self._job and not (isinstance(nextitem, RankTest) and nextitem.kind is self._job.kind):
            self._attempt(item, "teardown", self._job.finish)
            self._close()

    def pytest_sessionfinish(self):
        self._close()

    def _attempt(self, test, phase, action):
        """Do `action`, and put the ranks' output, and any failure of theirs, under `test`."""
        result = report = None
        try:
            result = action()
        except Broken as error:
            report = str(error)
        if report or phase == "call":
            for rank, output in self._job.outputs().items():
                test.add_report_section(phase, f"output of rank {rank} in", output)
        if report:
            self._close()
            pytest.fail(report, pytrace=False)
        return result

    def _close(self):
        job, self._job = self._job, None
        if job:
            job.close()


def _arguments(test):
    """For the pytest of a rank: the files that have tests of this kind, and how to show a fault."""
    config = test.config
    items = (item for item in test.session.items if isinstance(item, RankTest))
    return [
        *("-c", config.inipath, "--rootdir", config.rootpath, "-q", "--capture=no"),
        *("-p", "no:cacheprovider"),
        *("--tb", config.option.tbstyle, "-o", f"verbosity_assertions={config.option.verbose}"),
        *(["--showlocals"] if config.option.showlocals else []),
        *dict.fromkeys(item.path for item in items if item.kind is test.kind),
    ]
