"""When libkv's handles are freed: once closed, and after every call, child and view that uses them.

There is no lock here, since a finalizer may run inside any other step. Each change is one list operation, and
whichever comes last finds the pointer idle.
"""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, TypeVar

from ._c import NULL, Pointer, check, ffi, lib, run
from .errors import ClosedError, Error, InvalidError

SLICE_SECONDS = 0.05  # of a long wait: how soon it answers a signal, or its handle's closing
CLOSING_SECONDS = 1.0  # that close() waits for other threads' calls, before it leaves the freeing to them

H = TypeVar("H", bound="Handle")


class Resource:
    """A pointer. `with resource as pointer` keeps it from being freed meanwhile."""

    def __init__(
        self, pointer: Pointer, free: Callable[[Pointer], object], parents: list["Resource"]
    ) -> None:
        self.refusal = ""
        self._pointer = pointer
        self._free = [free]
        self._parents = parents
        self._callers: list[int] = []
        self._holds: list[None] = []
        self._is_abandoned = False
        self._process = os.getpid()
        for parent in parents:
            parent.hold()

    def __enter__(self) -> Pointer:
        self._callers.append(threading.get_ident())
        if self.refusal:
            Resource.__exit__(self)
            raise ClosedError(self.refusal)
        return self._pointer

    def __exit__(self, *_: object) -> None:
        self._callers.remove(threading.get_ident())
        if self._is_abandoned:
            self._free_if_idle()

    def hold(self) -> None:
        """Only inside a `with`."""
        self._holds.append(None)

    def release(self) -> None:
        self._holds.pop()
        if self._is_abandoned:
            self._free_if_idle()

    def await_other_threads(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        while set(self._callers) - {threading.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.001)

    def abandon(self) -> None:
        self.refusal = self.refusal or "the handle is closed"
        self._is_abandoned = True
        self._free_if_idle()

    def disown(self, refusal: str) -> None:
        """In a forked child, where libkv's threads are gone and its locks may be taken for ever."""
        self.refusal = refusal
        self._callers[:] = [caller for caller in self._callers if caller == threading.get_ident()]

    def _free_if_idle(self, current_process: Callable[[], int] = os.getpid) -> None:
        if self._callers or self._holds or self._process != current_process():
            return
        try:
            free = self._free.pop()
        except IndexError:
            return
        try:
            free(self._pointer)
        finally:
            for parent in reversed(self._parents):
                parent.release()


class ExclusiveResource(Resource):
    """A pointer that belongs to one thread at a time; the others wait their turn."""

    def __init__(self, pointer: Pointer, free: Callable[[Pointer], object], parents: list[Resource]) -> None:
        super().__init__(pointer, free, parents)
        self._turn = threading.RLock()

    def __enter__(self) -> Pointer:
        if self.refusal:
            raise ClosedError(self.refusal)
        self._turn.acquire()
        try:
            return Resource.__enter__(self)
        except BaseException:
            self._turn.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._turn.release()
        Resource.__exit__(self)


_open_handles: dict[int, "weakref.ref[Handle]"] = {}


def _all_handles() -> list["Handle"]:
    return [handle for reference in _open_handles.copy().values() if (handle := reference()) is not None]


class Handle:
    """Owns a Resource, and closes it when told to, when collected, or at exit."""

    _use: Resource
    _parents: tuple["Handle", ...] = ()

    def _own(
        self,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        *parents: "Handle | None",
        exclusive: bool = False,
    ) -> None:
        """Comes inside a `with` of each parent's _use. `free` must not refer to self."""
        self._parents = tuple(parent for parent in parents if parent is not None)
        kind = ExclusiveResource if exclusive else Resource
        self._use = kind(pointer, free, [parent._use for parent in self._parents])
        key, forget = id(self), _open_handles.pop
        _open_handles[key] = weakref.ref(self, lambda _: forget(key, None))

    def _create(
        self,
        kind: str,
        call: tuple[Any, ...],
        free: Callable[[Pointer], object],
        *parents: "Handle | None",
        exclusive: bool = False,
    ) -> Pointer:
        """Owns what the call, with those arguments, leaves in one more. After a failure, it frees NULL."""
        made = ffi.new(f"{kind} **")
        try:
            run(*call, made)
            self._own(made[0], free, *parents, exclusive=exclusive)
        except BaseException as failure:
            # Ctrl-C is raised as the call returns, and what that has made may be running on its parents.
            if "_use" not in self.__dict__:
                free(NULL if isinstance(failure, Error) else made[0])
            raise
        return made[0]

    @property
    def closed(self) -> bool:
        return bool(self._use.refusal)

    def close(self) -> None:
        """Closes what depends on this too. Memory that a view still shows lasts as long as the view."""
        self._use.refusal = self._use.refusal or f"the {type(self).__name__} is closed"
        for handle in reversed(_all_handles()):
            if self in handle._parents:
                handle.close()
        self._use.await_other_threads()
        self._use.abandon()
        _open_handles.pop(id(self), None)

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if "_use" in self.__dict__:
            self._use.abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


def use(name: str, handle: Handle, kind: type[Handle]) -> Resource:
    """For a handle that is an argument."""
    if not isinstance(handle, kind):
        raise InvalidError(f"{name} is a {type(handle).__name__}, and must be a {kind.__name__}")
    return handle._use


def use_if_given(name: str, handle: Handle | None, kind: type[Handle]) -> AbstractContextManager[Pointer]:
    return nullcontext(NULL) if handle is None else use(name, handle, kind)


def wait_in_slices(resource: Resource, wait: Callable[[Pointer, float], int], timeout: float) -> None:
    """Calls wait(pointer, seconds) until that gives any status but KV_TIMEOUT."""
    if not timeout >= 0:
        raise InvalidError(f"timeout is {timeout}, and must be 0 or more seconds")
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        seconds = min(max(deadline - began, 0), SLICE_SECONDS)
        with resource as pointer:
            status = wait(pointer, seconds)
            # A timeout that comes early is not the wait's, but that of the work which it waits for.
            if status != lib.KV_TIMEOUT or seconds < SLICE_SECONDS or time.monotonic() < began + seconds / 2:
                return check(status)


def _close_all() -> None:
    for handle in reversed(_all_handles()):
        handle.close()


def _disown_all() -> None:
    for handle in _all_handles():
        handle._use.disown(
            f"the {type(handle).__name__} belongs to the process that this one was forked from"
        )


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
