"""Which shared libraries the Linux app carries, and which it leaves to the system."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from contents import Entry

# Every desktop has these, and they must match its drivers, fonts and settings. Each with its Debian package.
SYSTEM = {
    r"ld-linux.*|lib(c|m|dl|rt|util|pthread|resolv)": "libc6",
    r"libstdc\+\+": "libstdc++6",
    r"libgcc_s": "libgcc-s1",
    r"libz": "zlib1g",
    r"libGL": "libgl1",
    r"libEGL": "libegl1",
    r"libfontconfig": "libfontconfig1",
    r"libfreetype": "libfreetype6",
    r"libg(lib|thread|object|io|module)-2\.0": "libglib2.0-0",
    r"libdbus-1": "libdbus-1-3",
    r"libX11": "libx11-6",
    r"libX11-xcb": "libx11-xcb1",
    r"libxcb": "libxcb1",
    r"libxcb-randr": "libxcb-randr0",
    r"libxcb-render": "libxcb-render0",
    r"libxcb-shm": "libxcb-shm0",
    r"libxcb-sync": "libxcb-sync1",
    r"libxcb-xfixes": "libxcb-xfixes0",
    r"libwayland-client": "libwayland-client0",
    r"libwayland-cursor": "libwayland-cursor0",
}
# The app runs without these: GTK gives its file dialogs, and readline, which is under the GPL, edits a terminal's line.
OPTIONAL = r"lib(gtk-3|gdk.*|pango.*|cairo.*|atk.*|harfbuzz|readline|tinfo)"


def _headers(file: Path | str) -> str:
    return subprocess.run(["objdump", "-p", file], capture_output=True, text=True, check=True).stdout


def _needs(file: Path | str) -> list[str]:
    return re.findall(r"NEEDED\s+(\S+)", _headers(file))


def _package(library: str) -> str | None:
    return next((name for pattern, name in SYSTEM.items() if re.fullmatch(pattern, library.partition(".so")[0])), None)


def carried(binaries: Iterable[Entry]) -> list[Entry]:
    """The modules and plugins, with what they link to, short of the system's libraries."""
    linked, kept = {}, []
    for entry in binaries:
        file = Path(entry[0])
        if file.parent.as_posix() in (".", "PySide6/Qt/lib") and entry[2] == "BINARY" and "libpython" not in file.name:
            linked[file.name] = entry
        else:
            kept.append(entry)
    present = {Path(name).name for name, _, _ in kept}
    for name, source, _ in kept:  # which grows meanwhile
        for library in _needs(source):
            if library in present or _package(library) or re.fullmatch(OPTIONAL, library.partition(".so")[0]):
                continue
            if library not in linked:
                raise SystemExit(f"{name} needs {library}, which is not installed. See linux/build-packages.txt.")
            present.add(library)
            kept.append(linked[library])
    return kept


def without_debugging_data(entry: Entry, folder: Path) -> Entry:
    """Libraries that a wheel has renamed are left alone, since stripping can break a patched file."""
    name, source, kind = entry
    if "site-packages" in Path(source).parts and "llvmlite" not in name:
        return entry
    (copy := folder / name).parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "--strip-unneeded", "-o", copy, source], check=True)
    shutil.copymode(source, copy)
    return name, str(copy), kind


def required_packages(app: Path) -> list[str]:
    """For a Debian package's Depends."""
    files = [file for file in app.rglob("*.so*") if not file.is_symlink()]
    text = "".join(map(_headers, files))
    glibc = max((int(major), int(minor)) for major, minor in re.findall(r"GLIBC_(\d+)\.(\d+)", text))
    names = set(filter(None, map(_package, re.findall(r"NEEDED\s+(\S+)", text)))) - {"libc6"}
    return ["libc6 (>= {}.{})".format(*glibc), *sorted(names)]
