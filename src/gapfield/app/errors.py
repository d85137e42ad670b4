"""Errors caused by the state of the service or its store. No message contains a credential."""

from typing import Self

from gapfield.core.errors import ErrorCode, GapfieldError, LimitError


class NotFoundError(GapfieldError):
    """The model, dataset or alias does not exist."""

    code = ErrorCode.NOT_FOUND


class ConflictError(GapfieldError):
    """The operation conflicts with the current state."""

    code = ErrorCode.CONFLICT


class ClaimLostError(ConflictError):
    """A fit was deleted or claimed by another process, so its model is not stored."""

    @classmethod
    def from_model_id(cls, model_id: str) -> Self:
        return cls(f"The fit of '{model_id}' was deleted or claimed by another process.")


class UnreadableModelError(GapfieldError):
    """A stored model is corrupt or has a newer format. The request itself is valid."""

    code = ErrorCode.UNREADABLE_MODEL


class ForbiddenError(GapfieldError):
    """The API key, host name or origin is not permitted."""

    code = ErrorCode.FORBIDDEN


class BusyError(GapfieldError):
    """The service is overloaded; a retry may succeed."""

    code = ErrorCode.BUSY


class OutOfMemoryError(LimitError):
    """The task exhausted the available memory; a retry would fail too."""

    code = ErrorCode.OUT_OF_MEMORY

    def __init__(
        self,
        detail: str = "The task ran out of memory. Use fewer rows or columns, or give the service "
        "more memory.",
    ) -> None:
        super().__init__(detail)


class InternalError(Exception):
    """A worker raised an unexpected exception, whose traceback is in `__notes__`."""


class StoreError(GapfieldError):
    """A store operation failed. Its transaction was applied completely or not at all."""

    code = ErrorCode.STORE_UNAVAILABLE


class StoreUnavailableError(StoreError):
    """The store is unreachable, unresponsive or overloaded; a retry may succeed."""


class StoreReplacedError(StoreError):
    """The store was emptied, replaced or rolled back while this process was using it."""


class StoreFullError(StoreError):
    """The store's memory or disk is full."""

    code = ErrorCode.STORE_FULL


class UnusableStoreError(StoreError):
    """The URL, credentials or stored layout are invalid; a retry would fail too."""
