"""Where compiled kernels are kept, and how a child process finds the engine."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    home = os.environ.get("FIRESIDE_HOME")
    usual = Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("Fireside", appauthor=False)
    return Path(os.environ.get("FIRESIDE_KERNEL_CACHE") or usual / "kernels").absolute()


@cache
def card_sources() -> str:
    """A digest of what runs on a card, apart from torch and the driver."""
    folder, triton = Path(__file__).parent, ""
    sources = [*sorted((folder / "torch").rglob("*.py")), folder.parent / "files/quantisations.py"]
    for name in ("triton", "triton-windows"):
        with suppress(metadata.PackageNotFoundError):
            triton = metadata.version(name)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources) + triton.encode()).hexdigest()


def child_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])}
