"""Fireside's GGUF engine. Importing it loads neither torch nor Numba, and it never touches the network."""

from fireside_engine.errors import Cancelled, ContextOverflow, EngineError, ModelError, TemplateError
from fireside_engine.files.header import Header, parse_header, read_header
from fireside_engine.requests import Choice, Event, Failure, Piece, Reading, Reply, Request, Sampling

__all__ = [
    "Cancelled",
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
    "parse_header",
    "read_header",
]
