"""Compiled kernels: cached on disk, made by child processes when they are missing, and linked into this one."""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs
from llvmlite import binding

from fireside_engine.backends.cpu.kernels import Kernel
from fireside_engine.backends.cpu.target import host_target
from fireside_engine.errors import ModelError
from fireside_engine.requests import Progress

MAX_COMPILERS = 4
_PACKAGE = Path(__file__).parents[2]


@cache
def _sources_digest() -> str:
    """Of everything that kernels are made from, so that the cache cannot go stale. A packaged app carries these too."""
    sources = [*sorted(Path(__file__).parent.rglob("*.py")), _PACKAGE / "files/quantisations.py", _PACKAGE / "ops.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources) + llvmlite.__version__.encode()).hexdigest()


def cache_folder() -> Path:
    home = os.environ.get("FIRESIDE_HOME")
    usual = Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("Fireside", appauthor=False)
    target = host_target()
    name = f"{target.triple}-{target.processor}-{_sources_digest()[:16]}"
    return Path(os.environ.get("FIRESIDE_KERNEL_CACHE") or usual / "kernels").absolute() / name


def symbol(kernel: Kernel) -> str:
    return re.sub(r"\W+", "_", str(kernel))


def store(folder: Path, kernel: Kernel, code: bytes) -> None:
    part = folder / f"{symbol(kernel)}.{os.getpid()}.part"
    part.write_bytes(hashlib.sha256(code).digest() + code)
    target = folder / f"{symbol(kernel)}.o"
    for _ in range(50):  # Windows refuses while the old file is being read, or a virus scanner holds the new one
        with suppress(PermissionError):
            part.replace(target)
            return
        time.sleep(0.02)
    part.replace(target)


def _fetch(folder: Path, kernel: Kernel) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        data = (folder / f"{symbol(kernel)}.o").read_bytes()
    except OSError:
        return None
    return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None


def _compile(folder: Path, kernels: list[Kernel], processes: int, report: Progress) -> None:
    # Numba's own optimiser would only do twice what the compiler does after it.
    environment = os.environ | {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "OPENBLAS_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(_PACKAGE.parent), *filter(None, sys.path)])
    with ExitStack() as stack:
        log, children = stack.enter_context(tempfile.TemporaryFile()), []
        for share in (kernels[first::processes] for first in range(processes)):
            # In a packaged app this is no Python, but its launcher answers to the same arguments.
            command = [sys.executable, "-P", "-m", f"{__package__}.compiler", str(folder)]
            flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, creationflags=flags
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
            assert child.stdin
            with suppress(OSError), child.stdin:  # one that has died already says why in the log
                child.stdin.write(repr([(kernel.name, kernel.constants) for kernel in share]).encode())
        left = kernels
        while any(child.poll() is None for child in children):
            left = [kernel for kernel in left if _fetch(folder, kernel) is None]
            report("Compiling kernels", 1 - len(left) / len(kernels))
            time.sleep(0.05)
        if any(child.returncode for child in children):
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines() or ["the compiler was stopped"]
            error = ModelError(f"The kernels for this processor could not be compiled: {lines[-1]}")
            error.add_note("\n".join(lines[-60:]))
            raise error


class Library:
    """The machine code lives as long as this does.

    A kernel's only outside symbols are those that LLVM adds (memset and its kin, and __chkstk on Windows), which the
    linker finds in the libraries that every process has loaded.
    """

    def __init__(self, kernels: Iterable[Kernel], processes: int, report: Progress) -> None:
        folder = cache_folder()
        found = {kernel: _fetch(folder, kernel) for kernel in kernels}
        if missing := [kernel for kernel, code in found.items() if code is None]:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ModelError(f"Compiled kernels cannot be kept in {folder}: {error.strerror}.") from error
            _compile(folder, missing, min(processes, MAX_COMPILERS, -(-len(missing) // 4)), report)
        self._linker = binding.create_mcjit_compiler(binding.parse_assembly(""), host_target().machine())
        for kernel, code in found.items():
            if not (code := code or _fetch(folder, kernel)):
                raise ModelError(f"The compiled kernels in {folder} were removed while they were loading.")
            self._linker.add_object_file(binding.ObjectFileRef.from_data(code))
        self._linker.finalize_object()
        self._addresses = {kernel: self._linker.get_function_address(symbol(kernel)) for kernel in found}

    def address(self, kernel: Kernel) -> int:
        return int(self._addresses[kernel])

    def function(self, kernel: Kernel, parameters: int) -> Callable[..., None]:
        """Calling it releases the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(self.address(kernel))
