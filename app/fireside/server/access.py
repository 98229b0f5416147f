"""Where the server listens, and whom it answers."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from fireside.server.limits import Refusal

DEFAULT_PORT = 8080
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d*)?")


@dataclass(frozen=True)
class Access:
    port: int = DEFAULT_PORT  # 0 takes a free one
    host: str = "127.0.0.1"
    key: str = field(default="", repr=False)
    names: tuple[str, ...] = ()  # further host names under which clients know this server

    def listen(self) -> socket.socket:
        """Raises ValueError or OSError, with a sentence for the user."""
        if not 0 <= self.port <= 65535:
            raise ValueError(f"The port must be from 0 to 65535, not {self.port}.")
        if not re.fullmatch("[!-~]*", self.key):
            raise ValueError("An API key can have only ASCII letters, digits and punctuation, and no spaces.")
        try:
            host = "127.0.0.1" if self.host.lower() == "localhost" else self.host  # which could also resolve to ::1
            family, *_, address = socket.getaddrinfo(host, self.port, type=socket.SOCK_STREAM)[0]
        except (socket.gaierror, UnicodeError):
            raise ValueError(f"There is no address {self.host!r} to listen on.") from None
        if not self.key and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(f"Other computers could reach {self.host}, so serving on it needs an API key.")
        try:
            return socket.create_server(address, family=family, backlog=1024)
        except OSError as error:
            reason = (error.strerror or os.strerror(error.errno or 0)).partition(" (while")[0]
            raise OSError(f"The server cannot listen on port {self.port} of {self.host}: {reason}.") from None

    def admit(self, headers: Mapping[str, str], public: bool) -> None:
        """Raises a Refusal for a web page's request, and for one without the key unless it is `public`."""
        host = headers.get("Host", "")
        if not self._is_own(host):
            raise Refusal(f"This server does not answer to the Host {host!r}.", status=403)
        if (origin := headers.get("Origin")) not in (None, f"http://{host}"):
            raise Refusal(f"Web pages may not use this server, and this request has the Origin {origin!r}.", status=403)
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")
        if self.key and not public and not (given.isascii() and hmac.compare_digest(given, self.key)):
            raise Refusal("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.", status=401)

    def _is_own(self, host: str) -> bool:
        """A page can point its own name at this computer, and so become the server's origin. Any port will do."""
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        name = (match[1] or match[2]).removesuffix(".")
        known = ["localhost", self.host, *self.names]
        if self.key:
            machine = socket.gethostname()
            known += [machine, f"{machine}.local"]
        if name in map(str.lower, known):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or bool(self.key)
        except ValueError:
            return False


def url(listener: socket.socket) -> str:
    """An address at which this computer reaches it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
