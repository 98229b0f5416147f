"""The settings panel. Its controls are built from the declarations in fireside.core.settings."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from PySide6.QtCore import QCoreApplication, Qt, Signal
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QCheckBox, QLineEdit, QMenu, QScrollArea, QSlider, QWidget

from fireside.core.models import figures
from fireside.core.settings import MODEL_SETTINGS, SETTINGS, Setting, sampling
from fireside.services.engine import EngineService
from fireside.ui import dialogs, theme
from fireside.ui.editor import Editor
from fireside.ui.widgets import Button, Card, Label, add_choice, column, literal, row, set_role, set_tip, show_menu
from fireside_engine import Sampling, default_threads, plan_memory

WIDTH = 292
_ALWAYS_EXPLAINED = ("batch_size", "penalty_window")
_UNSET = {"seed": "Random", "max_tokens": "None"}
_OFF = {"repeat_penalty": 1, "top_p": 1, "top_k": 0, "min_p": 0}


def _tr(text: str) -> str:
    return QCoreApplication.translate("Settings", text)


def _steps(low: float, high: float, step: float) -> list[float]:
    return [round(low + step * number, 3) for number in range(round((high - low) / step) + 1)]


def _stops(key: str, trained_context: int) -> Sequence[float]:
    """Where a slider rests: the useful part of the range. Any allowed value can be typed."""
    sizes = [size for power in range(9, 22) for size in (2**power, 3 * 2 ** (power - 1)) if size <= 4 * trained_context]
    return {
        "context_size": sorted({*sizes, trained_context}),
        "batch_size": [2**power for power in range(4, 13)],
        "temperature": _steps(0, 2, 0.05),
        "top_p": _steps(0, 1, 0.01),
        "min_p": _steps(0, 0.5, 0.01),
        "top_k": range(101),
        "repeat_penalty": _steps(1, 2, 0.01),
        "presence_penalty": _steps(-2, 2, 0.05),
        "frequency_penalty": _steps(-2, 2, 0.05),
        "penalty_window": [0, *(2**power for power in range(4, 14)), -1],
        "threads": range(1, max(os.cpu_count() or 1, 2) + 1),
    }.get(key, ())


def stretch_cost(size: int, trained: int) -> str:
    return _tr(
        "This model was trained on {:,} tokens. Stretching it to {:,} makes every reply somewhat worse, short ones "
        "too, and recall of distant text is not assured. YaRN loses less; linear suits models tuned for it."
    ).format(trained, size)


class _Slider(QSlider):
    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # scrolling the panel must not change what passes under the pointer


class NumberControl(QWidget):
    """A number that can be typed, and usually dragged. Clearing it brings back the default."""

    chosen = Signal(object)
    previewed = Signal(object)

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self._setting, name = setting, _tr(setting.label)
        self._stops: Sequence[float] = ()
        self._value: Any = None
        self.field = QLineEdit(alignment=Qt.AlignmentFlag.AlignRight)
        set_role(self.field, "value")
        self.field.setFixedWidth(96)
        self.slider = _Slider(Qt.Orientation.Horizontal)
        self.slider.setPageStep(2)
        self.slider.setTracking(False)
        self.reset = Button(_tr("Reset"), "tiny", lambda: self.chosen.emit(setting.default))
        self.reset.setAccessibleName(_tr("Reset {}").format(name))
        self.hint, label = Label("", "small", wrap=True), Label(name, "control")
        for widget in (self.field, self.slider):
            widget.setAccessibleName(name)
            widget.setAccessibleDescription(_tr(setting.help))
        set_tip(label, _tr(setting.help))
        self.setLayout(column(row(label, self.reset, None, self.field, spacing=4), self.slider, self.hint, spacing=1))
        self.field.editingFinished.connect(self._typed)
        self.slider.valueChanged.connect(lambda index: self.chosen.emit(setting.kind(self._stops[index])))
        self.slider.sliderMoved.connect(self._dragged)

    def _dragged(self, index: int) -> None:
        self.field.setText(self._text(self._stops[index]))
        self.previewed.emit(self._stops[index])

    def _text(self, value: Any) -> str:
        key = self._setting.key
        if value is None:
            return ""
        text = f"{round(value, 4)}" if self._setting.kind is float else str(value) if key == "seed" else f"{value:,}"
        if key == "penalty_window":
            return _tr("{} (all)").format(text) if value < 0 else _tr("{} tokens").format(text)
        return _tr("{} (off)").format(text) if _OFF.get(key) == value else text

    def show_value(self, value: Any, own: bool, stops: Sequence[float]) -> None:
        self._value, self._stops = value, stops
        self.field.setText(self._text(value))
        self.reset.setVisible(own)
        self.slider.setVisible(bool(stops))
        if stops:
            self.slider.blockSignals(True)
            self.slider.setRange(0, len(stops) - 1)
            self.slider.setValue(min(range(len(stops)), key=lambda index: abs(stops[index] - (value or 0))))
            self.slider.blockSignals(False)
        self.explain(_tr(self._setting.help) if self._setting.key in _ALWAYS_EXPLAINED else "")

    def explain(self, text: str, role: str = "small") -> None:
        self.hint.setText(text)
        self.hint.setVisible(bool(text))
        set_role(self.hint, role)

    def _typed(self) -> None:
        if self.field.text() == self._text(self._value):
            return
        # A comma groups digits in a whole number, and is the decimal mark in any other.
        typed = re.sub(r"\s+\(?[^\W\d]+\)?$", "", self.field.text().strip())
        typed = re.sub(r"[,\s](?=\d{3}\b)", "", typed) if self._setting.kind is int else typed.replace(",", ".")
        try:
            self.chosen.emit(self._setting.parse(typed) if typed else self._setting.default)
        except ValueError as error:
            self.field.setText(self._text(self._value))
            self.explain(str(error), "error")


class SettingsPanel(Card):
    def __init__(self, engine: EngineService) -> None:
        super().__init__("side")
        self._engine, self._settings = engine, engine.settings
        self._wanted_context: int | None = None  # beyond the trained one, until the user says how to stretch
        self.numbers: dict[str, NumberControl] = {}
        self.switches: dict[str, QCheckBox] = {}
        self.preset = Button("", "tiny", self._show_presets, "down")
        self.preset.setLayoutDirection(Qt.LayoutDirection.RightToLeft)
        self.preset.setAccessibleName(_tr("Presets"))
        self.system_prompt = Editor(_tr("System prompt"), 13, lines=(3, 12), submits=False)
        self.system_prompt.setPlaceholderText(_tr(SETTINGS["system_prompt"].help))
        self.system_prompt.textChanged.connect(self._prompt_typed)
        self.stretch, self.stretch_cost = Card("notice"), Label("", "small", wrap=True)
        self.stretches = {
            kind: Button(name, "quiet", functools.partial(self._stretch, kind))
            for kind, name in (("yarn", _tr("Use YaRN")), ("linear", _tr("Use linear")))
        }
        self.stretch.setLayout(
            column(
                row(7, self.stretch_cost, spacing=0),
                row(*self.stretches.values(), None, spacing=2),
                margins=(4, 10, 8, 6),
            )
        )
        self.template = Button(_tr("Edit…"), "link", lambda: dialogs.edit_template(self, engine))
        self.template.setAccessibleName(_tr("Edit the chat template"))
        self.template_origin = Label("", "small", wrap=True)
        self.separate = QCheckBox(_tr("Separate settings for this model"))
        self.separate.clicked.connect(self._set_separate)
        self.advanced, self.fold = QWidget(), Button(_tr("Advanced"), "fold", self._toggle_advanced, "right")
        self.advanced.setLayout(column(*self._controls("Advanced"), self.separate, spacing=14))
        self.advanced.hide()
        body = column(
            Label(_tr("System prompt"), "section"), -6, self.system_prompt, spacing=13, margins=(20, 10, 10, 16)
        )
        for group in ("Model", "Sampling", "Penalties"):
            body.addLayout(column(12, Label(_tr(group), "section"), spacing=0))
            for control in self._controls(group):
                body.addWidget(control)
        body.addLayout(column(6, row(self.fold, None), self.advanced, None))
        page, scroller = QWidget(), QScrollArea(widgetResizable=True)
        page.setLayout(body)
        page.setFixedWidth(WIDTH - 10)
        scroller.setWidget(page)
        scroller.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        scroller.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        title = row(Label(_tr("Settings"), "heading"), None, self.preset, margins=(20, 17, 14, 12))
        self.setLayout(column(title, scroller, spacing=0))
        self.setFixedWidth(WIDTH)
        self.numbers["context_size"].previewed.connect(self._explain_context)
        engine.changed.connect(self._model_changed)
        engine.settingsChanged.connect(self.refresh)
        self.refresh()

    def _controls(self, group: str) -> list[QWidget]:
        controls: list[QWidget] = []
        for setting in (each for each in MODEL_SETTINGS if each.group == group):
            key, change = setting.key, functools.partial(self._change, setting.key)
            if setting.kind is bool:
                self.switches[key] = QCheckBox(_tr(setting.label))
                set_tip(self.switches[key], _tr(setting.help))
                self.switches[key].toggled.connect(change)
                controls.append(self.switches[key])
            elif key == "rope_scaling":
                controls.append(self.stretch)
            elif key == "template":
                controls.append(QWidget())
                head = row(Label(_tr(setting.label), "control"), None, self.template)
                controls[-1].setLayout(column(head, self.template_origin, spacing=0))
            else:
                self.numbers[key] = NumberControl(setting)
                self.numbers[key].chosen.connect(change)
                controls.append(self.numbers[key])
        return controls

    def _toggle_advanced(self) -> None:
        self.advanced.setHidden(not self.advanced.isHidden())
        self.fold.setIcon(theme.icon("right" if self.advanced.isHidden() else "down"))

    def _prompt_typed(self) -> None:
        self._change("system_prompt", self.system_prompt.text())

    def _change(self, key: str, value: Any) -> None:
        engine = self._engine
        if key != "context_size":
            if value != engine.values()[key]:
                engine.set(**{key: value})
            return
        beyond = bool(value and engine.info and value > engine.info.trained_context)
        self._wanted_context = value if beyond and not engine.values()["rope_scaling"] else None
        if self._wanted_context:
            self.refresh()
        else:
            engine.set(context_size=value, rope_scaling=engine.values()["rope_scaling"] if beyond else None)

    def _stretch(self, kind: str) -> None:
        size, self._wanted_context = self._wanted_context or self._engine.values()["context_size"], None
        self._engine.set(context_size=size, rope_scaling=kind)

    def _set_separate(self, separate: bool) -> None:
        if self._engine.chosen:
            self._settings.set_separate(self._engine.chosen, separate)
            self._engine.settings_edited()

    def _model_changed(self) -> None:
        self._wanted_context = self._wanted_context if self._engine.info else None
        self.refresh()

    def refresh(self) -> None:
        engine, values, info = self._engine, self._engine.values(), self._engine.info
        planned = engine.model.context_size if engine.model else None
        context = self._wanted_context or values["context_size"] or planned
        shown = values | vars(sampling(values, info.sampling if info else Sampling()))
        shown |= {"context_size": context, "threads": values["threads"] or default_threads()}
        remote = engine.remote
        for key, control in self.numbers.items():
            own = values[key] != SETTINGS[key].default or (key == "context_size" and bool(self._wanted_context))
            honoured = not remote or remote.dialect.honours(key)
            value = shown[key] if not remote else values[key] if honoured else None
            control.show_value(value, own and honoured, _stops(key, info.trained_context if info else 8192))
            control.setEnabled(honoured)
            control.field.setPlaceholderText(_tr("Server's") if remote else _tr(_UNSET.get(key, "")))
            if not honoured:
                control.explain(_tr("Fireside cannot set this on this server"))
        for key, switch in self.switches.items():
            switch.setChecked(values[key])
            switch.setEnabled(not remote)
        if self.system_prompt.text() != values["system_prompt"]:
            self.system_prompt.setPlainText(values["system_prompt"])
        self.numbers["context_size"].setEnabled(info is not None)
        self._explain_context(context)
        self.stretch.setVisible(bool(info and context and context > info.trained_context))
        if info and context:
            self.stretch_cost.setText(stretch_cost(context, info.trained_context))
        for kind, button in self.stretches.items():
            button.setCheckable(True)
            button.setChecked(kind == values["rope_scaling"])
            set_role(button, "link" if self._wanted_context else "quiet")
        self.template.setEnabled(engine.path is not None)
        self.template_origin.setText(dialogs.template_origin(engine))
        settings, model = self._settings, engine.chosen
        self.separate.setEnabled(model is not None)
        self.separate.setChecked(bool(model and settings.is_separate(model)))
        names = [name for name in (*settings.presets(), None) if settings.matches_preset(name, model)]
        name = (names[0] or _tr("Model default")) if names else _tr("Custom")
        self.preset.setText(_tr("Preset: {}").format(name if len(name) <= 16 else name[:15] + "…"))

    def _explain_context(self, size: int | None) -> None:
        control, engine = self.numbers["context_size"], self._engine
        if engine.remote:
            return None
        if not engine.info or not size:
            return control.explain("" if engine.info else _tr("Depends on the model"))
        plan = plan_memory(engine.info, size, engine.values()["batch_size"])
        said = _tr("Needs {} when full; {} is free").format(figures.size(plan.total), figures.size(plan.available))
        if size == self._wanted_context:
            said += "\n" + _tr("Not in use until you choose how to stretch")
        control.explain(said, "error" if not plan.fits else "warning" if size == self._wanted_context else "small")

    def _show_presets(self) -> None:
        settings, path, menu = self._settings, self._engine.chosen, QMenu(self)

        def then(change: Callable[..., object], *arguments: object) -> None:
            change(*arguments)
            self._engine.settings_edited()

        for name in (None, *settings.presets()):
            apply = functools.partial(then, settings.apply_preset, name, path)
            add_choice(menu, name or _tr("Model default"), settings.matches_preset(name, path), apply)
        menu.addSeparator()
        save = functools.partial(
            dialogs.ask_name, self, _tr("Name the preset"), "", lambda name: then(settings.save_preset, name, path)
        )
        menu.addAction(_tr("Save as a preset…"), save)
        if settings.presets():
            deletion = menu.addMenu(_tr("Delete"))
            for each in settings.presets():
                deletion.addAction(literal(each), functools.partial(then, settings.delete_preset, each))
        show_menu(menu, self.preset)
