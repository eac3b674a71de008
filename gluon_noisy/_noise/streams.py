"""A random stream of its own for each thread and child process that did not seed one.

MXNet starts every thread and process at seed 0, and a forked child repeats its parent.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
from itertools import count
from typing import Any

import mxnet as mx
import numpy as np


class _Thread(threading.local):
    is_seeded = False
    is_deriving = False
    bits: np.random.BitGenerator | None = None


_SEED = "gluon_noisy.seed"
_thread = _Thread()
_tickets = count()  # numbers the threads and forks of this process
_forks: tuple[int, ...] = ()  # the tickets that led to this process


def own_stream() -> None:
    """Call before drawing. It leaves alone the program's main thread, and any that seeded."""
    if _thread.is_seeded or _is_main_thread():
        return
    process = multiprocessing.current_process()
    # No two workers have the same place in the program's tree of processes and threads.
    place = (len(process._identity), *process._identity, *_forks, next(_tickets))
    (seed,) = np.random.SeedSequence(_inherited().get(_SEED), spawn_key=place).generate_state(1)
    _thread.is_deriving = True
    mx.random.seed(int(seed))
    _thread.is_deriving = False


def own_bits() -> np.random.BitGenerator:
    """Random bits for NumPy, which start again whenever this thread's MXNet stream is seeded."""
    own_stream()
    if _thread.bits is None:
        # `randint` has another stream than our samplers, so this leaves their numbers alone.
        key = mx.nd.random.randint(0, 2**31 - 1, shape=4, ctx=mx.cpu())
        _thread.bits = np.random.SFC64(key.asnumpy())
    return _thread.bits


def _is_main_thread() -> bool:
    is_first_process = not _forks and multiprocessing.parent_process() is None
    return is_first_process and threading.current_thread() is threading.main_thread()


def _inherited() -> dict[str, Any]:
    """What `multiprocessing` hands to each child, however it is started."""
    return vars(multiprocessing.current_process())["_config"]


def _note_seed(result: int, function: Any, arguments: tuple[Any, ...]) -> int:
    global _tickets
    _thread.is_seeded, _thread.bits = True, None
    if not _thread.is_deriving:
        _inherited()[_SEED] = arguments[0].value % 2**32
        # If a worker's seed restarted the count, the workers after it would repeat earlier ones.
        if _is_main_thread():
            _tickets = count()
    return result


def _after_fork_in_child() -> None:
    global _forks
    _forks += (next(_tickets),)
    _thread.is_seeded = False


# MXNet cannot say whether a stream was seeded. Every way to seed one ends in these two calls.
mx.base._LIB.MXRandomSeed.errcheck = mx.base._LIB.MXRandomSeedContext.errcheck = _note_seed
os.register_at_fork(after_in_parent=lambda: next(_tickets), after_in_child=_after_fork_in_child)
