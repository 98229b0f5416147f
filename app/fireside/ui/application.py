"""The Qt application, as the desktop knows it."""

from pathlib import Path

from PySide6.QtCore import QEvent, Signal
from PySide6.QtGui import QFileOpenEvent
from PySide6.QtWidgets import QApplication


class Application(QApplication):
    opened = Signal(object)  # a Path: macOS sends a double-clicked file as an event, and not as an argument

    def __init__(self) -> None:
        super().__init__(["fireside"])
        self.setApplicationName("Fireside")
        self.setDesktopFileName("fireside")  # by which Wayland finds the icon

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QFileOpenEvent) and event.file():
            self.opened.emit(Path(event.file()))
            return True
        return super().event(event)
