"""One exception for each of libkv's statuses, with libkv's sentence as its message."""

from typing import ClassVar

from ._libkv import ffi, lib


class Error(Exception):
    """The base of all. A call that raises one has changed nothing."""

    code: ClassVar[int] = lib.KV_SYSTEM

    @property
    def status(self) -> str:
        """The constant's name in C, such as "KV_FULL"."""
        return str(ffi.string(lib.kv_status_name(self.code)), "ascii")

    @property
    def temporary(self) -> bool:
        """Whether the same call may succeed later."""
        return bool(lib.kv_status_is_temporary(self.code))


class InvalidError(Error, ValueError):
    """A bad argument or malformed input."""

    code = lib.KV_INVALID


class NotFoundError(Error, LookupError):
    """No such sequence, pool or file."""

    code = lib.KV_NOT_FOUND


class ExistsError(Error):
    """The id or name is taken."""

    code = lib.KV_EXISTS


class MismatchError(Error):
    """The two ends hold caches of different models."""

    code = lib.KV_MISMATCH


class LossyError(Error):
    """The dtype would narrow, and the caller did not allow that."""

    code = lib.KV_LOSSY


class ExpiredError(Error):
    """A ticket is spent, or the tokens that were asked for have been dropped."""

    code = lib.KV_EXPIRED


class DamagedError(Error):
    """Data is cut short, or fails its checksum or digest."""

    code = lib.KV_DAMAGED


class UnsupportedError(Error):
    """This build, machine or peer cannot do it."""

    code = lib.KV_UNSUPPORTED


class DeniedError(Error):
    """A wrong key, or missing permission."""

    code = lib.KV_DENIED


class TooLargeError(Error):
    """It would not fit even if nothing else were there."""

    code = lib.KV_TOO_LARGE


class NoMemoryError(Error, MemoryError):
    """The host or the GPU has too little memory."""

    code = lib.KV_NO_MEMORY


class OperatingSystemError(Error):
    """Any other failure of the operating system."""

    code = lib.KV_SYSTEM


class CancelledError(Error):
    """The transfer was cancelled."""

    code = lib.KV_CANCELLED


class NotCachedError(Error):
    """The task's adapter is not cached, and no weights came with the request."""

    code = lib.KV_NOT_CACHED


class DisabledError(Error):
    """The pool has no adapter cache, or no host tier."""

    code = lib.KV_DISABLED


class FullError(Error):
    """Too few pages are free at the moment."""

    code = lib.KV_FULL


class BusyError(Error):
    """Something else is using the sequence, the ticket or the task."""

    code = lib.KV_BUSY


class TimedOutError(Error, TimeoutError):
    """A deadline has passed."""

    code = lib.KV_TIMEOUT


class PeerLostError(Error):
    """Another rank or pool has gone."""

    code = lib.KV_PEER_LOST


class DeviceLostError(Error):
    """A GPU has failed, and only a new process can use it again."""

    code = lib.KV_DEVICE_LOST


class ClosedError(InvalidError):
    """The handle is closed, or was inherited through a fork."""


_KINDS = {kind.code: kind for kind in Error.__subclasses__()}


def _error_for(status: int, sentence: object) -> Error:
    return _KINDS.get(status, Error)(str(ffi.string(sentence), "utf-8", "replace"))


def _check(status: int) -> None:
    if status:
        raise _error_for(status, lib.kv_last_error())
