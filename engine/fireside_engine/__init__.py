"""Fireside's GGUF engine. Importing it loads neither torch nor Numba, and it never touches the network."""

from fireside_engine.errors import Cancelled, ContextOverflow, EngineError, ModelError, TemplateError
from fireside_engine.files.convert import convert_safetensors, converted_header, convertible
from fireside_engine.files.header import Header, parse_header, read_header
from fireside_engine.requests import Choice, Event, Failure, Piece, Reading, Reply, Request, Sampling
from fireside_engine.text.template import ChatTemplate
from fireside_engine.text.tokenizer import Tokenizer

__all__ = [
    "Cancelled",
    "ChatTemplate",
    "Choice",
    "ContextOverflow",
    "EngineError",
    "Event",
    "Failure",
    "Header",
    "ModelError",
    "Piece",
    "Reading",
    "Reply",
    "Request",
    "Sampling",
    "TemplateError",
    "Tokenizer",
    "convert_safetensors",
    "converted_header",
    "convertible",
    "parse_header",
    "read_header",
]
