"""A chat request's messages, as a prompt."""

from typing import Any

from fireside.server.fields import Fields
from fireside.server.limits import MAX_TEXTS, Refusal
from fireside.server.model import Model
from fireside_engine import ChatTemplate, TemplateError

_NEUTRAL = {"name": ("",), "tool_calls": ([],), "tool_call_id": (), "function_call": (), "audio": (), "refusal": ("",)}


def chat_prompt(fields: Fields, model: Model) -> tuple[list[int], dict[str, str]]:
    """The tokens, and the reply that they leave unfinished, if any: as in llama.cpp, one that comes last goes on."""
    template = model.loaded.template
    given = fields.require("messages", list)
    if not 0 < len(given) <= MAX_TEXTS:
        fields.refuse("messages", f"must have from 1 to {MAX_TEXTS:,} messages")
    messages = [_message(each, f"messages[{index}]") for index, each in enumerate(given)]
    model.require_plausible(text for message in messages for text in message.values())
    going_on = fields.take("continue_final_message", bool, default=messages[-1]["role"] == "assistant")
    if not fields.take("add_generation_prompt", bool, default=True) and not going_on:
        fields.refuse("add_generation_prompt", "can be false only when the last message is continued")
    form = fields.peek("response_format")
    if going_on and (fields.peek("json_schema") is not None or form not in (None, {}, {"type": "text"})):
        fields.refuse("messages", "cannot end with a reply to continue when a schema binds the whole reply")
    try:
        prompt = template.prompt(messages, thinking=_thinking(fields, template), continue_last=going_on)
    except TemplateError as error:
        raise Refusal(str(error), "messages") from None
    return prompt, messages[-1] if going_on else {}


def _message(given: Any, where: str) -> dict[str, str]:
    fields = Fields(given, where)
    role = fields.require("role", str)
    content = (fields.take if role == "assistant" else fields.require)("content", str, list) or ""
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    reasoning = fields.take(fields.spelling("reasoning_content", "reasoning"), str, default="")
    fields.finish(["annotations", "parsed"], _NEUTRAL)  # clients send a reply back as they hold it
    return {"role": role, "content": content, "reasoning_content": reasoning}


def _text(given: Any, where: str) -> str:
    part = Fields(given, where)
    if (kind := part.require("type", str)) != "text":
        part.refuse("type", f"is {kind!r}, but Fireside reads only text")
    text: str = part.require("text", str)
    part.finish(["cache_control", "prompt_cache_breakpoint"])
    return text


def _thinking(fields: Fields, template: ChatTemplate) -> bool | str | None:
    """OpenAI's reasoning_effort, or llama.cpp's variables. One that the template never reads changes nothing."""
    variables = fields.take("chat_template_kwargs", dict, default={})
    asked = {
        f"chat_template_kwargs.{name}": value
        for name, value in variables.items()
        if value is not None and name in (template.source or "")
    }
    effort = fields.take("reasoning_effort", str)
    if effort is not None and (effort != "none" or template.markers.reasons):
        asked["reasoning_effort"] = False if effort == "none" else effort
    for name, value in asked.items():
        if name.rpartition(".")[2] not in ("enable_thinking", "thinking", "reasoning_effort"):
            fields.refuse(name, "is not supported, and would change the result")
        if not isinstance(value, bool | str) or value not in template.thinking_options:
            offered = ", ".join(str(option).lower() for option in template.thinking_options) or "no such switch"
            fields.refuse(name, f"cannot be honoured: for reasoning, this model's template offers {offered}")
    if len(set(asked.values())) > 1:
        fields.refuse("chat_template_kwargs", "asks for reasoning in ways that disagree")
    return next(iter(asked.values()), None)
