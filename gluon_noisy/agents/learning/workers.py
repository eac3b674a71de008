"""Forked worker processes that send reports, and leave nothing running however they end."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Generator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, Callable

from .. import stops
from ..envs.errors import Misfit

Job = Callable[[], Generator[Any, None, None]]

_SECONDS_TO_CLOSE = 5


class Workers:
    def __init__(self) -> None:
        self._processes: dict[Connection, Any] = {}

    def start(self, job: Job) -> None:
        # Forked workers inherit the memory, and any environments that the caller registered.
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        with sender:
            # It is no daemon, since a daemon's environment could not start a process.
            process = context.Process(target=_work, args=(job, sender, os.getpid()))
            process.start()
        self._processes[receiver] = process

    def are_working(self) -> bool:
        return any(process.is_alive() for process in self._processes.values())

    def receive(self) -> list[Any]:
        """The reports that have come. A worker's error or death is raised."""
        reports = []
        for receiver, process in self._processes.items():
            exit_code = process.exitcode  # read first, so that its last words are not missed
            with suppress(EOFError):
                while receiver.poll():
                    reports.append(receiver.recv())
            if exit_code:
                reports.append(RuntimeError(f"an A3C worker died with exit code {exit_code}"))
        for report in reports:
            if isinstance(report, Exception):
                stops.check()  # the same signal may have ended the worker
                raise report
        return reports

    def close(self) -> None:
        """Let each worker close its environment, then kill whatever is left of its group."""
        for process in self._processes.values():
            process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        try:
            while self.are_working() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            for receiver, process in self._processes.items():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
                receiver.close()


def _work(job: Job, sender: Connection, parent: int) -> None:
    os.setpgid(0, 0)  # the group will hold the processes that its environment starts
    with stops.deferred():
        try:
            with closing(job()) as reports:
                for report in reports:
                    if os.getppid() != parent:
                        break
                    sender.send(report)
        except Misfit as error:
            sender.send(error)
        except (Exception, SystemExit):
            sender.send(RuntimeError(f"an A3C worker failed:\n{traceback.format_exc()}"))
        finally:
            if os.getppid() != parent:  # it was killed, so nobody else will clear up
                os.killpg(0, signal.SIGKILL)
