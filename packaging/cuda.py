"""The CUDA edition is the usual app with a folder that holds torch, Triton and NVIDIA's libraries as pip left them.

They are not frozen: their libraries find each other by relative paths, and Triton reads its own sources and metadata.
"""

import os
import re
import runpy
import shutil
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from contents import distributions

EDITION = "FIRESIDE_BUILD_CUDA"  # tells the recipe
_NOT_FOR_LIBRARIES = re.compile(
    r"__|_?(antigravity|crypt|curses|g?dbm|distutils|ensurepip|idlelib|lib2to3|nis|this|tkinter|turtle)"
)
_NOT_FOR_RUNNING = ("torch/include/", "torch/test/", "..")  # the last are scripts


def require_torch() -> None:
    if not runpy.run_path(str(metadata.distribution("torch").locate_file("torch/version.py"))).get("cuda"):
        raise SystemExit("The CUDA edition carries the installed torch, which has no CUDA. See docs/gpu.md for one.")


def standard_modules() -> list[str]:
    """All of Python's, since PyInstaller does not see what torch imports."""
    names = []
    for name in sorted(sys.stdlib_module_names):
        if not _NOT_FOR_LIBRARIES.match(name) and (spec := find_spec(name)):
            names.append(name)
            for folder in map(Path, spec.submodule_search_locations or ()):
                parts = [file.relative_to(folder).with_suffix("").parts for file in folder.rglob("[!_]*.py")]
                names += [".".join((name, *each)) for each in parts if not {"test", "tests"} & set(each)]
    return names


def carry(internal: Path) -> None:
    """Each distribution's licence comes along in its dist-info folder."""
    tritons = [name for name in metadata.packages_distributions().get("triton", ()) if "triton" in name]
    for distribution in distributions("torch", *tritons, unused=()).values():
        for file in distribution.files or ():
            if not file.as_posix().startswith(_NOT_FOR_RUNNING) and (source := Path(str(file.locate()))).is_file():
                (target := internal / "cuda" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, target)
    # Triton builds its launcher against Python's headers, which it looks for under the app's prefix.
    headers = Path(sysconfig.get_path("include"))
    shutil.copytree(headers, internal / os.path.relpath(headers, sys.base_prefix), dirs_exist_ok=True)
    with (internal / "licences/README.txt").open("a", encoding="utf-8") as notice:
        notice.write("\nThe parts in ../cuda have their licences in their .dist-info folders there.\n")
