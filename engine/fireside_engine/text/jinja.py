"""Renders a chat template as transformers does, within a budget of time and memory."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import minijinja

from fireside_engine.errors import TemplateError

MAX_SOURCE_CHARACTERS = 1 << 18  # the longest real templates have about 17,000
_MAX_PAIR_FUEL = 200_000_000
_MAX_LINKS = 500  # names and signs in one tag; real templates have under 50
_MAX_BRANCHES = 200  # elifs in all; real templates have up to 20
_OPENING = re.compile(r"\{[{%]|\{#.*?(?:#\}|\Z)", re.DOTALL)
_CODE = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}%]\}|\w+|\S""", re.DOTALL)
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


class _OutOfFuel(TemplateError):
    pass


def prepare(source: str) -> str:
    """The source as `render` takes it. Refuses what would overflow the stack of minijinja's recursive compiler."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateError(f"The chat template is longer than {MAX_SOURCE_CHARACTERS:,} characters.")
    branches = links = 0
    inside = False
    position = 0
    while match := (_CODE if inside else _OPENING).search(source, position):
        position, word = match.end(), match[0]
        if word in ("{{", "{%"):
            inside, links = True, 0
        elif word in ("}}", "%}"):
            inside = False
        elif inside and word[0] not in "'\"":
            links, branches = links + 1, branches + (word == "elif")
            if links > _MAX_LINKS or branches > _MAX_BRANCHES:
                raise TemplateError("The chat template has an expression or a chain of branches that is far too long.")
    source = re.sub("\r\n?", "\n", source)  # as Jinja does
    # {% generation %} marks the reply for training, and prints its body.
    return _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)


def render(source: str, messages: Sequence[Mapping[str, str]], date: datetime.date, **variables: Any) -> str:
    """Fuel pays for instructions and for the size of strings, and is given in proportion to the chat."""
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}

    def attempt(chat: Sequence[Mapping[str, str]], per_pair: int) -> str:
        characters = sum(len(text) for message in chat for text in message.values())
        fuel = 200_000 + 1_000 * len(chat) + characters // 2 + min(per_pair * len(chat) ** 2, _MAX_PAIR_FUEL)
        return _run(source, fuel, date, {"messages": [dict(message) for message in chat], **variables})

    try:
        return attempt(messages, 0)
    except _OutOfFuel:
        # Gemma 4's scans the chat once for every message. Only one that finishes a short chat gets fuel for that.
        attempt(messages[:101], 20)
        return attempt(messages, 20)


def _run(source: str, fuel: int, date: datetime.date, variables: Mapping[str, Any]) -> str:
    # An environment for each call: they are cheap, and its fuel and date are this call's alone.
    environment = minijinja.Environment(
        fuel=fuel,
        debug=False,
        trim_blocks=True,
        lstrip_blocks=True,
        filters={"tojson": _to_json},
        tests={"iterable": lambda value: isinstance(value, Iterable)},  # minijinja says yes to none
        globals={"raise_exception": _refuse, "strftime_now": lambda pattern: _format_date(date, pattern)},
        finalizer=lambda _: NotImplemented,  # changes nothing, but Python code is where other threads get the GIL
    )
    try:
        return environment.render_str(source, "template", **variables)
    except minijinja.TemplateError as error:
        if error.kind == "OutOfFuel":
            raise _OutOfFuel("The chat template does not finish, or writes far too much.") from error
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
