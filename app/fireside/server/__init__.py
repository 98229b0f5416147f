"""The local server: OpenAI's and llama.cpp's HTTP interfaces over a worker. Importing it loads no web framework."""

from fireside.server.access import DEFAULT_PORT, Access
from fireside.server.limits import Limits
from fireside.server.server import Server

__all__ = ["DEFAULT_PORT", "Access", "Limits", "Server"]
