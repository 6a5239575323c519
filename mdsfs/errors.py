"""The errors that mdsfs expects. Each message gives the cause and, if there is one, a remedy."""


class MdsfsError(Exception):
    """An error that is shown to the user as a line or two, without a traceback."""


class UsageError(MdsfsError):
    """The command or one of its options is wrong."""


class DatasetError(MdsfsError):
    """An index is unreadable, contradicts itself, or exceeds a limit."""


class DamagedError(MdsfsError):
    """A shard's bytes do not match the index, or its structure is inconsistent."""


class MalformedError(MdsfsError):
    """One value in an otherwise valid shard does not follow its column's encoding."""


class AbsentError(MalformedError):
    """A sample has no value in a column that may lack one, and so it has no file there."""


class BadNameError(MdsfsError):
    """A plan or a batch size does not parse, or exceeds a limit."""


class ReplacedError(MdsfsError):
    """A file that the daemon makes has come out differently, and now has another inode."""


class CacheError(MdsfsError):
    """The cache folder cannot be used, or has no room."""


class StoreError(MdsfsError):
    """A request to a store failed. Stores raise one of the four kinds below."""


class MissingError(StoreError):
    """The file does not exist."""


class DeniedError(StoreError):
    """The store refuses the request, and would refuse it again."""


class ChangedError(StoreError):
    """The file is not the version that is being served."""


class TryAgainError(StoreError):
    """The same request may succeed later."""

    def __init__(self, message: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """How many seconds the store has asked us to wait."""


class BadRangeError(TryAgainError):
    """The store answered a request for a range wrongly. The whole file may still come right."""


class DiskFullError(CacheError, TryAgainError):
    """The cache's disk is full. Another program may free it soon, so readers wait."""
