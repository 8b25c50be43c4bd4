"""Results that outlast an interruption: a file of JSON lines, each a key and its value."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar

from benchmarks import QUICK

K = TypeVar("K")
V = TypeVar("V")


class Store(Generic[K, V]):
    def __init__(
        self, path: Path, parse: Callable[[Any], tuple[K, V]] = tuple, *, resume: bool = True
    ) -> None:
        """`parse` makes a key and a value of a line's JSON. The quick form writes nothing."""
        self._path, self._parse = path, parse
        if not resume and not QUICK:
            path.unlink(missing_ok=True)
        lines = path.read_text().splitlines() if resume and path.exists() else []
        self.results = dict(parse(json.loads(line)) for line in lines)

    def forget(self, is_stale: Callable[[K], bool]) -> None:
        self.results = {key: own for key, own in self.results.items() if not is_stale(key)}
        if not QUICK and self._path.exists():
            lines = (json.dumps(pair, default=asdict) + "\n" for pair in self.results.items())
            self._path.write_text("".join(lines))

    def ensure(self, key: K, measure: Callable[..., V], *args: object) -> V:
        """The stored value. If there is none, it is `measure(*args)`."""
        if key not in self.results:
            line = json.dumps([key, measure(*args)], default=asdict)
            _, self.results[key] = self._parse(json.loads(line))  # As a later run will read it.
            if not QUICK:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a") as file:
                    print(line, file=file)
        return self.results[key]
