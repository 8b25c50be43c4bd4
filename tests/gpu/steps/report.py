"""The folder of logs and their summary. Both are always up to date, for a kill may come next."""

from gpu.steps.failures_at_once import MARK

PASSED = "passed"
# Under one step in the summary. A job that cannot start fails hundreds of tests.
SHOWN_LINES = 15


class Report:
    """There is a log for each part, not for each step, so that a run leaves at most eight files."""

    def __init__(self, folder, heading, names):
        self.folder, self._heading = folder, heading
        self._verdicts = dict.fromkeys(names, "NOT RUN")
        self._failures = {name: [] for name in names}
        folder.mkdir(parents=True, exist_ok=True)
        self._save()

    def begin_log(self, name):
        self._log = self.folder / f"{name}.log"
        self._log.write_text("")

    def started(self, name):
        self._verdicts[name] = "UNFINISHED"
        self._save()

    def wrote(self, name, line):
        with self._log.open("a") as log:
            print(f"{name}| {line}", file=log)
        if line.startswith(MARK):
            self._failures[name].append(line.removeprefix(MARK))
            self._save()

    def ended(self, name, verdict, seconds, last_words):
        self._verdicts[name] = f"{verdict} in {seconds:.0f} s"
        if verdict != PASSED and not self._failures[name]:
            self._failures[name] = last_words
        elif last_words:
            self._verdicts[name] += f": {last_words[-1].strip('= ')}"
        self.wrote(name, self._verdicts[name])
        self._save()
        print(f"{name}: {self._verdicts[name]}", flush=True)

    def has_passed(self, names):
        return all(self._verdicts[name].startswith(PASSED) for name in names)

    def summary(self):
        lines = [self._heading]
        for name, verdict in self._verdicts.items():
            failures = self._failures[name]
            lines += [f"{name}: {verdict}", *(f"    {line}" for line in failures[:SHOWN_LINES])]
            if failures[SHOWN_LINES:]:
                lines.append(f"    and {len(failures) - SHOWN_LINES} more")
        return "\n".join(lines) + "\n"

    def _save(self):
        draft = self.folder / "summary.new"
        draft.write_text(self.summary())
        draft.replace(self.folder / "summary.txt")
