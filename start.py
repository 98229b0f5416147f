"""Set Fireside up in .venv beside this file, and run it.

python start.py              open the window
python start.py COMMAND ...  the command line: pull, list, run, serve, bench
python start.py test ...     the tests; further arguments go to pytest
python start.py build        the app that needs no Python, into dist/
"""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TOOLS = {"test": ["-P", "-m", "pytest"], "build": ["packaging/build.py"]}


def install(with_tools: bool) -> None:
    """Does nothing if this very pyproject.toml has been installed from this very folder."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    stamp = ENVIRONMENT / "installed"
    done = stamp.read_text() if stamp.exists() and PYTHON.exists() else ""
    if done == f"{digest} tools" or (done == digest and not with_tools):
        return
    print("Installing Fireside's libraries into .venv. This takes a few minutes, once.", file=sys.stderr)
    try:
        if not done:
            venv.create(ENVIRONMENT, symlinks=os.name != "nt", with_pip=True)
        command = [str(PYTHON), "-m", "pip", "install", "--editable", ".[dev]" if with_tools else "."]
        subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)
    except subprocess.CalledProcessError as error:
        if "ensurepip" in error.cmd:
            sys.exit("This Python cannot make virtual environments. On Debian and Ubuntu, install python3-venv.")
        sys.exit("The installation failed; pip says why above.")
    stamp.write_text(f"{digest} tools" if with_tools else digest)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Fireside needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    tool = TOOLS.get(arguments[0]) if arguments else None
    install(bool(tool))
    if tool:
        os.chdir(ROOT)
    command = [str(PYTHON), *([*tool, *arguments[1:]] if tool else ["-P", "-m", "fireside", *arguments])]
    if os.name != "nt":
        os.execv(PYTHON, command)
    signal.signal(signal.SIGINT, lambda *details: None)  # Ctrl+C is for the program, which shares this console
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
