"""The two ways in which a launch goes wrong."""


class Refusal(ValueError):
    """The request cannot be carried out as written. Nothing was started."""


class JobFailed(RuntimeError):
    """The job did not succeed. `status` is the launcher's exit status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
