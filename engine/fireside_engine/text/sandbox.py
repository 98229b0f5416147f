"""Runs templates in a child process, which is watched and replaced.

Fuel counts instructions, but a single one can take for ever or overflow the stack: comparing, printing or freeing lists
that contain themselves or are nested thousands deep. A template comes with a downloaded file, so it must not be able
to do that to the process that holds the chats. Nor must a schema, so its grammar is tried out here first.
"""

import datetime
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

from fireside_engine.errors import TemplateError
from fireside_engine.text import renderer

# Of one job, before what its fuel adds. The time is the processor's, so a busy machine does not use it up.
MAX_SECONDS = 3.0
MAX_BYTES = 512 << 20
_FUEL_PER_SECOND = 2_000_000  # far below any processor's pace
_WATCH_SECONDS = 0.05


class Runaway(TemplateError):
    """The child crashed or had to be stopped. That is too costly to try again with other messages."""


def run(source: str, fuel: int, longest: int, date: datetime.date, variables: Mapping[str, Any]) -> renderer.Result:
    """From any thread."""
    job = pickle.dumps((source, fuel, longest, date, variables))
    return _sandbox(os.getpid()).run(job, MAX_SECONDS + fuel / _FUEL_PER_SECOND, MAX_BYTES + 32 * len(job))


def try_grammar(grammar: str) -> renderer.Result:
    """From any thread."""
    return _sandbox(os.getpid()).run(pickle.dumps(grammar), MAX_SECONDS, MAX_BYTES)


@cache
def _sandbox(process: int) -> "_Sandbox":
    """Jobs leave nothing behind, so all templates share one. A forked process must not use its parent's pipes."""
    return _Sandbox()


class _Sandbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def run(self, job: bytes, seconds: float, memory: int) -> renderer.Result:
        with self._lock:
            child, self._child = self._child, None  # it is put back only after a whole exchange
            if not child or child.process.poll() is not None:
                child = _Child()
            done = threading.Event()
            watcher = threading.Thread(target=child.watch, args=(done, seconds, memory), daemon=True)
            try:
                watcher.start()
                result = child.ask(job)
            except BaseException:
                child.close()
                raise
            finally:
                done.set()
            watcher.join()
            self._child = child
            return result


class _Child:
    def __init__(self) -> None:
        # In a packaged app this is no Python, but its launcher answers to -m. Elsewhere -m would import the engine.
        program = ["-m", renderer.__name__] if getattr(sys, "frozen", False) else [renderer.__file__]
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise Runaway(f"The process that runs chat templates cannot be started: {error.strerror}.") from error
        self.close = weakref.finalize(self, _end, self.process)

    def ask(self, job: bytes) -> renderer.Result:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(job)
            self.process.stdin.flush()
            result: renderer.Result = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise Runaway("The chat template crashes, does not finish, or takes far too much memory.") from error
        return result

    def watch(self, done: threading.Event, seconds: float, memory: int) -> None:
        """Kill the process if it passes a limit before `done` is set."""
        deadline = None
        with suppress(psutil.Error):  # it has ended by itself
            while not done.wait(_WATCH_SECONDS):
                own = psutil.Process(self.process.pid)
                family = [own, *own.children()]  # on Windows, a virtual environment's Python starts the real one
                used = sum(sum(each.cpu_times()[:2]) for each in family)
                deadline = deadline or used + seconds
                if used > deadline or sum(each.memory_info().rss for each in family) > memory:
                    self.process.kill()


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # which closes the pipes and waits
        process.kill()
