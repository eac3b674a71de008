"""Stopping on Ctrl-C, SIGTERM or SIGHUP at a moment when the run can be saved."""

from __future__ import annotations

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Callable

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop(BaseException):
    """A signal has asked the run to end."""


class _Thread(threading.local):
    pending: int | None = None  # the signal that is being held back
    mask: Any = None  # from before a fork


_thread = _Thread()
_first_handlers: dict[int, Any] = {}  # from before any of ours


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], Any]) -> Iterator[dict[int, Any]]:
    """Yield the handlers that it replaces. An ignored signal stays so, as under nohup."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield {}
        return
    numbers = [x for x in _SIGNALS if signal.getsignal(x) not in (signal.SIG_IGN, None)]
    before: dict[int, Any] = {number: signal.signal(number, handler) for number in numbers}
    is_outermost = not _first_handlers
    if is_outermost:
        _first_handlers.update(before)
    try:
        yield before
    finally:
        _install(before)
        if is_outermost:
            _first_handlers.clear()


@contextmanager
def deferred() -> Iterator[None]:
    """A signal raises `Stop` in `check` and `interruptible` alone. After the block it is resent.

    Raised just anywhere, an exception could be lost in an array's finaliser, or cut a save short.
    """

    def defer(number: int, frame: FrameType | None) -> None:
        if _thread.pending:
            return
        _thread.pending = number
        if signal.SIGINT in before:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, before[signal.SIGINT])
        if any(x.f_code is interruptible.__code__ for x, _ in traceback.walk_stack(frame)):
            raise Stop

    before: dict[int, Any] = {}
    try:
        with handled_by(defer) as before, suppress(Stop):
            yield
    finally:
        number, _thread.pending = _thread.pending, None
    if number:
        signal.raise_signal(number)
        raise KeyboardInterrupt  # its handler let the program go on, but the run is unfinished


def is_pending() -> bool:
    return _thread.pending is not None


def check() -> None:
    if is_pending():
        raise Stop


def interruptible(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an environment, which may be slow or stuck, so that a stop does not wait for it."""
    check()
    try:
        return function(*args, **kwargs)
    except Exception:
        check()  # the same signal has probably ended its simulator
        raise


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


# A process that an environment forks must not inherit our handlers, or it would ignore
# `terminate`. Signals wait during the fork, so that an early one does not reach them either.


def _before_fork() -> None:
    _thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _first_handlers)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _thread.mask)


def _after_fork_in_child() -> None:
    _install(_first_handlers)
    _first_handlers.clear()
    _thread.pending = None
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
