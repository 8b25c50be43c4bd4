"""What `elastic.run` rolls back, and copies from rank 0 to the others."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class State:
    """The base class for a state of your own, which overrides `save`, `restore` and `sync`.

    `bcast_object(obj)` returns rank 0's `obj`, and `get_rank()` this rank's number.
    """

    _commits = 0

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def save(self) -> None:
        """Keep a copy of the present values, in this rank's memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the values that were last saved. It must not communicate."""
        raise NotImplementedError

    def sync(self) -> None:
        """Take rank 0's values. Every rank calls it."""
        raise NotImplementedError

    def _rewind(self) -> None:
        """In a recovery, make up for the steps that a schedule has dropped. Every rank calls it."""

    def reset(self) -> None:
        """Override this to adapt to new ranks and a new size."""

    def commit(self) -> None:
        """Make the present values those that a fault goes back to. It sends nothing."""
        self.save()
        self._commits += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Does nothing, as no host joins a running job."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have `on_reset` call each of `callbacks`, without arguments."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Call `reset` and then the callbacks. `elastic.run` does so after each recovery."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()


class Keeper:
    """Saves, restores and syncs one object in place, through its `state_dict`."""

    def __init__(self, kept: Any) -> None:
        self.kept = kept

    def snapshot(self) -> Any:
        return copy.deepcopy(self.kept.state_dict())

    def load(self, snapshot: Any) -> None:
        # Many objects adopt what they load, and would then change the snapshot.
        self.kept.load_state_dict(copy.deepcopy(snapshot))

    def sync(self, from_root: Callable[[Any], Any]) -> None:
        self.kept.load_state_dict(from_root(self.kept.state_dict()))


class _Snapshot(NamedTuple):
    keeper: Keeper
    content: Any


class ObjectState(State):
    """A state of plain values. Each keyword becomes an attribute, and is saved at once.

    Values are saved as deep copies, and replaced by `restore` and `sync`.
    """

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        for name in kwargs:
            if name in vars(self) or hasattr(ObjectState, name):
                raise ValueError(
                    f"{name!r} is already an attribute of every elastic state; give the value "
                    "another name"
                )
        self._names = tuple(kwargs)
        vars(self).update(kwargs)
        self._save()  # A subclass may not be ready for its own save() yet.

    _names: tuple[str, ...] = ()
    _saved: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        # Being defined, this lets type checkers accept the attributes that keywords have made.
        raise AttributeError(f"the state has no {name!r}; pass it as a keyword when you make it")

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name in self._names and value is not vars(self).get(name)
        super().__setattr__(name, value)
        # What was saved of the object before need not fit this one.
        if is_new and (keeper := self._keeper(value)) is not None:
            self._saved[name] = _Snapshot(keeper, keeper.snapshot())

    def _keeper(self, value: object) -> Keeper | None:
        """What serves `value` in place, or None for a value that is replaced."""
        return None

    def _sort(self) -> tuple[dict[str, Keeper], dict[str, Any]]:
        values = {name: getattr(self, name) for name in self._names}
        keepers = {
            name: keeper for name, value in values.items() if (keeper := self._keeper(value))
        }
        return keepers, {name: value for name, value in values.items() if name not in keepers}

    def _save(self) -> None:
        keepers, plain = self._sort()
        saved = _copy(plain, keepers.values())
        self._saved = saved | {
            n: _Snapshot(keeper, keeper.snapshot()) for n, keeper in keepers.items()
        }

    def save(self) -> None:
        self._save()

    def restore(self) -> None:
        snapshots = {name: s for name, s in self._saved.items() if isinstance(s, _Snapshot)}
        for name, (keeper, content) in snapshots.items():
            vars(self)[name] = keeper.kept
            keeper.load(content)
        plain = {name: value for name, value in self._saved.items() if name not in snapshots}
        vars(self).update(_copy(plain, (snapshot.keeper for snapshot in snapshots.values())))

    def sync(self) -> None:
        """Take rank 0's values, and save them. Every rank calls it."""
        # A fault on the way must not undo a checkpoint that was loaded since the last commit.
        self._save()
        keepers, plain = self._sort()
        is_root = self._rank() == 0
        for name in sorted(keepers):
            keepers[name].sync(self._bcast_object)
        roots = self._bcast_object(plain if is_root else None)
        if not is_root:
            vars(self).update(roots)
            self._save()


def _copy(values: dict[str, Any], keepers: Iterable[Keeper]) -> dict[str, Any]:
    """A deep copy that still refers to the very objects that are served in place."""
    return copy.deepcopy(values, {id(keeper.kept): keeper.kept for keeper in keepers})
