"""Build the app for this system into dist/."""

import argparse
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgRenderer

import cuda
import installers
from contents import HERE, ROOT

MAX_DOWNLOAD_BYTES, MAX_CUDA_BYTES = 300_000_000, 4_000_000_000


def draw_icons(folder: Path) -> None:
    for ending, size in (("png", 256), ("ico", 256), ("icns", 512)):
        image = QImage(size, size, QImage.Format.Format_ARGB32)
        image.fill(Qt.GlobalColor.transparent)
        with QPainter(image) as painter:
            QSvgRenderer(str(installers.ICON)).render(painter)
        if not image.save(str(folder / f"fireside.{ending}")):
            raise SystemExit(f"Qt could not write the icon as {ending}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="compress little: the same app, a larger download")
    parser.add_argument("--cuda", action="store_true", help="the CUDA edition, which carries the installed torch")
    options = parser.parse_args()
    if options.cuda:
        cuda.require_torch()
    build = installers.Build(metadata.version("fireside"), ROOT / "build", ROOT / "dist", options.quick, options.cuda)
    limit = MAX_CUDA_BYTES if build.cuda else MAX_DOWNLOAD_BYTES
    os.umask(0o022)  # every user must be able to read what a package installs
    for folder in (build.work, build.output):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    draw_icons(build.work)
    places = [f"--workpath={build.work}", f"--distpath={build.work / 'app'}"]
    command = [sys.executable, "-P", "-m", "PyInstaller", "--log-level=WARN", *places, str(HERE / "fireside.spec")]
    if subprocess.run(command, env=os.environ | {cuda.EDITION: "1" * build.cuda}).returncode:
        raise SystemExit("PyInstaller failed, and says why above.")
    if build.cuda:
        cuda.carry(build.work / "app/Fireside/_internal")
    for file in {"linux": installers.linux, "darwin": installers.macos, "win32": installers.windows}[sys.platform](
        build
    ):
        print(f"{file} ({file.stat().st_size / 1e6:.0f} MB)")
        if file.stat().st_size > limit:
            raise SystemExit(f"That is more than {limit / 1e6:.0f} MB. See what is new in {build.work}.")


if __name__ == "__main__":
    main()
