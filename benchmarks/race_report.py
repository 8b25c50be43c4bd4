"""The tables and the plot of `time_to_loss.py`. Run alone, it redraws the last results."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from harness import RESULTS, print_table
from race_entrants import ALONE, AVERAGER, DILOCO, FP16, FP32, LOCAL, POWER_SGD, VOTE, Setting
from race_search import DENSE_ADAMW, Runs


class Link(NamedTuple):
    name: str
    r: float  # How many steps' compute the fp32 gradients take on it.
    round_trip: float


SLOW = Link("slow", 75, 0)
LINKS = [Link("fast", 3, 0), SLOW, Link("slow, 50 ms", 75, 0.05)]
OURS, ADAMW_PEERS, MUON_PEERS, LIMIT = "horosign", "AdamW", "Muon", "the limit"
_ADAMW = replace(DENSE_ADAMW, way=ALONE)
_ROUNDS = replace(_ADAMW, way=LOCAL, size=16)
# Timed for their steps alone, and set beside the forecast of that name.
FORECAST = {
    "DDP with fp16": replace(_ADAMW, way=FP16),
    "a vote": replace(_ADAMW, way=VOTE, optimizer="signadamw", clip=None),
    "Local(4)": replace(_ROUNDS, size=4),
    "Local(16)": _ROUNDS,
}
_QUICK_FORECASTS = [setting for setting in FORECAST.values() if setting.way != FP16]
BY_DEFAULT = replace(_ROUNDS, delay=1)


def kind(setting: Setting) -> str:
    if setting.way in (ALONE, VOTE, LOCAL):
        return LIMIT if setting.way == ALONE else OURS
    return MUON_PEERS if setting.has_muon else ADAMW_PEERS


def label(setting: Setting) -> str:
    size = f"rank {setting.size}" if setting.way == POWER_SGD else f"rounds of {setting.size}"
    return setting.contender + f", {size}" * bool(setting.size)


class Field:
    """The contenders on one link, each with its steps and its seconds a step in every turn."""

    def __init__(
        self,
        hosts: int,
        step_seconds: list[list[float]] | None = None,
        exchange_seconds: dict[str, float] | None = None,
    ) -> None:
        runs, self.turns_a_run = Runs(), 2 if hosts == 2 else 1
        steps: dict[Setting, float | None] = {}
        # DDP takes the same steps on any number of hosts. The averager is credited with that too.
        for run in runs.best(2):
            way = run.setting.way
            ways = (ALONE, FP32, FP16) if way == FP32 else {way} & {POWER_SGD, AVERAGER}
            steps |= {replace(run.setting, way=way): runs.needed(run) for way in ways}
        steps |= {run.setting: runs.needed(run) for run in runs.best(hosts)}
        steps = dict.fromkeys([_ADAMW, BY_DEFAULT, *FORECAST.values()]) | steps
        self.settings, self.steps = list(steps), list(steps.values())
        self.step_seconds = step_seconds or [[] for _ in steps]
        self.exchange_seconds = exchange_seconds or {}

    def step(self, setting: Setting, run: int | None = None) -> float:
        """The mean of all its turns, or of those in one of three runs, if it took any."""
        own = self.step_seconds[self.settings.index(setting)]
        turns = self.turns_a_run
        seconds = statistics.mean(own if run is None else own[turns * run :][:turns] or own)
        return seconds + (
            self.exchange_seconds[AVERAGER] / setting.size if setting.way == AVERAGER else 0
        )

    @property
    def alone(self) -> float:
        return self.step(_ADAMW)

    def seconds(self, place: int, run: int | None = None) -> float:
        setting, steps = self.settings[place], self.steps[place]
        flush = self.exchange_seconds[LOCAL] if setting.way == LOCAL else 0
        return steps * self.step(setting, run) + flush if steps else float("inf")

    def best(self, chosen: Callable[[Setting], bool]) -> int:
        return min((n for n, own in enumerate(self.settings) if chosen(own)), key=self.seconds)

    def best_of(self, *kinds: str) -> int:
        return self.best(lambda setting: kind(setting) in kinds)

    def close(self, factor: float) -> Iterable[int]:
        """Those whose times go into a ratio, or might."""
        for place, setting in enumerate(self.settings):
            is_in_a_ratio = setting in (_ADAMW, _ROUNDS, BY_DEFAULT)
            is_forecast = setting in _QUICK_FORECASTS and len(self.step_seconds[place]) < 4
            may_lead = kind(setting) != LIMIT and self._behind(place) <= factor
            if is_in_a_ratio or is_forecast or may_lead:
                yield place

    def _behind(self, place: int) -> float:
        return self.seconds(place) / self.seconds(self.best_of(kind(self.settings[place])))

    def finalists(self) -> list[int]:
        return [
            *map(self.best_of, (OURS, MUON_PEERS, ADAMW_PEERS)),
            self.settings.index(DENSE_ADAMW),
        ]

    def whole_steps(self, place: int) -> int:
        return self.settings[place].whole(self.steps[place] or 0)


def _spread(ratio: Callable[[int | None], float]) -> str:
    least, _, most = sorted(map(ratio, range(3)))
    return f"{ratio(None):.2f} ({least:.2f} to {most:.2f})"


def _ratios(field: Field) -> dict[str, str]:
    ours, limit = field.best_of(OURS), field.settings.index(_ADAMW)

    def seconds(above: int, below: int) -> str:
        return _spread(lambda run: field.seconds(above, run) / field.seconds(below, run))

    def step(setting: Setting) -> str:
        return _spread(lambda run: field.step(setting, run) / field.step(_ADAMW, run))

    return {
        "Best peer with AdamW ÷ horosign": seconds(field.best_of(ADAMW_PEERS), ours),
        "Best peer with Muon ÷ horosign": seconds(field.best_of(MUON_PEERS), ours),
        "horosign ÷ AdamW with no communication": seconds(ours, limit),
        "A step of `Local(16)` ÷ no communication": step(BY_DEFAULT),
        "The same with `delay=2`": step(_ROUNDS),
    }


def _cell(field: Field, contender: str) -> str:
    place = field.best(lambda setting: setting.contender == contender)
    setting, steps = field.settings[place], field.steps[place]
    size = f" [{setting.size}]" * bool(setting.size)
    return (
        f"{field.seconds(place):.0f} = {steps:.0f} at {field.step(setting) * 1e3:.0f}{size}"
        if steps
        else ""
    )


def _tables(found: dict[str, Any]) -> None:
    links = [found["links"][link.name] for link in LINKS]
    fields = [Field(found["hosts"], *link["times"]) for link in links]
    header = [
        f"{link.name}: {own['rate'] / 1e6:.3g} Mbit/s"
        for link, own in zip(LINKS, links, strict=True)
    ]
    ways = [ALONE, FP32, FP16, POWER_SGD, AVERAGER, DILOCO, VOTE, LOCAL]
    raced = [s for s, steps in zip(fields[0].settings, fields[0].steps, strict=True) if steps]
    raced.sort(key=lambda setting: (ways.index(setting.way), setting.has_muon))
    rows = [
        [contender, *(_cell(field, contender) for field in fields)]
        for contender in dict.fromkeys(setting.contender for setting in raced)
    ]
    ratios = list(map(_ratios, fields))
    rows += [[f"**{name}**", *(own[name] for own in ratios)] for name in ratios[0]]
    print_table([f"{found['hosts']} hosts: seconds = steps at ms each", *header], rows)
    print_table(
        [f"{found['hosts']} hosts: forecast ÷ measured", *header],
        (
            [
                name,
                *(
                    f"{k['forecast'][name] / f.step(setting):.2f} of {f.step(setting) * 1e3:.0f} ms"
                    for k, f in zip(links, fields, strict=True)
                ),
            ]
            for name, setting in FORECAST.items()
        ),
    )


def _whole_runs(field: Field, curves: dict[str, Sequence[Sequence[float]]]) -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure(figsize=(7.5, 3.8), layout="constrained"), []
    axes = figure.subplots()
    for key, curve in curves.items():
        place, (seconds, losses) = int(key), zip(*curve, strict=True)
        setting = field.settings[place]
        if setting == DENSE_ADAMW:  # Its link had no limit, but TCP took time.
            share = field.seconds(field.settings.index(_ADAMW)) / seconds[-1]
            name = "dense AdamW on a link of infinite speed"
            axes.plot([own * share for own in seconds], losses, "k:", label=name)
            continue
        axes.plot(seconds, losses, "o-" if kind(setting) == OURS else "s--", label=label(setting))
        figures = f"{field.seconds(place):.1f}", f"{seconds[-1]:.1f}", f"{losses[-1]:.4f}"
        rows.append([label(setting), *figures])
    print_table(["Whole runs on the slow link", "Product", "Seconds", "Held-out loss"], rows)
    axes.axhline(Runs().target, color="gray", linewidth=0.8)
    axes.set(xlabel="seconds", ylabel="held-out loss, nats per byte", xlim=(0, None))
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(RESULTS / "race.png", dpi=90)
    print(f"\nThe plot is {RESULTS / 'race.png'}")


def report() -> None:
    for path in sorted(RESULTS.glob("race?.json")):
        _tables(found := json.loads(path.read_text()))
        if found["whole"]:
            _whole_runs(Field(found["hosts"], *found["links"][SLOW.name]["times"]), found["whole"])


if __name__ == "__main__":
    report()
