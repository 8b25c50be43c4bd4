"""The exceptions that horosign raises."""


class HorosignError(RuntimeError):
    """An operation among the ranks could not be done."""


class MismatchError(HorosignError):
    """The ranks disagree about an operation. Every member raises it, and the job stays usable."""


class NonFiniteError(HorosignError):
    """A rank voted on a NaN or an infinity. Every member raises it, and the job stays usable."""


class RankLostError(HorosignError):
    """A rank died or stopped answering. Every later call raises it too."""


class NotPlainError(HorosignError, ValueError):
    """A value is more than plain data and tensors, where only those are taken."""


class HostsUpdatedInterrupt(RuntimeError):
    """Asks `elastic.run` to start over without restoring, and without a sync if `skip_sync`."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class UsageError(ValueError, RuntimeError):
    """A mistake for which scripts written for Horovod may catch either type."""


HorovodInternalError = HorosignError
