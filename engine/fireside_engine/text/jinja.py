"""Renders a chat template as transformers does, within a budget of time and memory."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import minijinja

from fireside_engine.errors import TemplateError

MAX_SOURCE_CHARACTERS = 1 << 18  # the longest real templates have about 20,000
_MAX_FUEL = 200_000_000
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def render(source: str, messages: Sequence[Mapping[str, str]], date: datetime.date, **variables: Any) -> str:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateError(f"The chat template is longer than {MAX_SOURCE_CHARACTERS:,} characters.")
    # Fuel pays for instructions and for the size of strings. Some templates scan the whole chat for every message.
    characters = sum(len(text) for message in messages for text in message.values())
    fuel = 200_000 + 2_000 * len(messages) + 20 * len(messages) ** 2 + 2 * characters
    # An environment for each call: they are cheap, and its fuel and date are this call's alone.
    environment = minijinja.Environment(
        fuel=min(fuel, _MAX_FUEL),
        debug=False,
        trim_blocks=True,
        lstrip_blocks=True,
        filters={"tojson": _to_json},
        tests={"iterable": lambda value: isinstance(value, Iterable)},  # minijinja says yes to none
        globals={"raise_exception": _refuse, "strftime_now": lambda pattern: _format_date(date, pattern)},
    )
    # {% generation %} marks the reply for training, and prints its body.
    source = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
    try:
        return environment.render_str(source, "template", messages=[dict(each) for each in messages], **variables)
    except minijinja.TemplateError as error:
        if error.kind == "OutOfFuel":
            raise TemplateError("The chat template does not finish, or writes far too much.") from error
        raise TemplateError(f"The chat template is broken: {error.message[:300]}.") from error
    except (TypeError, ValueError, RecursionError) as error:  # from the functions above, given nonsense
        raise TemplateError(f"The chat template is broken: {error}.") from error


def _refuse(message: object) -> NoReturn:
    raise TemplateError(f"The chat template refuses these messages: {str(message)[:300].rstrip('.')}.")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if indent is not None and not 0 <= indent <= 16:
        raise ValueError(f"tojson cannot indent by {indent}")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _format_date(date: datetime.date, pattern: str) -> str:
    """Midnight of `date` in English, whatever the locale. Qt sets the locale, and Windows lacks codes like %-d."""
    month, day = _MONTHS.split()[date.month - 1], _DAYS.split()[date.weekday()]
    names = {"B": month, "b": month[:3], "A": day, "a": day[:3], "p": "AM"}
    midnight = datetime.datetime(date.year, date.month, date.day)

    def field(code: re.Match[str]) -> str:
        text = names.get(code[2]) or midnight.strftime("%" + code[2])
        return (text.lstrip("0 ") or "0") if code[1] else text

    if len(pattern) > 200:
        raise ValueError("strftime_now was given a pattern of over 200 characters")
    return re.sub("%(-?)([A-Za-z%])", field, pattern)
