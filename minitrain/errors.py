"""The errors that a command turns into one line and an exit status."""


class UserError(Exception):
    """Something that the user can mend. The message is one line: the cause, then the remedy."""


class RankError(RuntimeError):
    """A rank raised an exception or died. The message names it, and has its traceback."""

    def __init__(self, rank: int, what_happened: str) -> None:
        super().__init__(rank, what_happened)
        self.rank = rank

    def __str__(self) -> str:
        return "rank {} {}".format(*self.args)


class Stopped(Exception):
    """A signal ended a run early, and the run was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.status = 128 + signal  # as a shell reports it
