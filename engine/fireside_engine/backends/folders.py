"""Where compiled kernels are kept, and how a child process finds the engine."""

import os
import sys
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    home = os.environ.get("FIRESIDE_HOME")
    usual = Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("Fireside", appauthor=False)
    return Path(os.environ.get("FIRESIDE_KERNEL_CACHE") or usual / "kernels").absolute()


def child_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])}
