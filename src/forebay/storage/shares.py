"""The URLs of shares, and the rule for links that the server and a direct reader both follow.

    forebay://TOKEN@HOST:PORT/NAME/...          from `forebay serve`
    forebay://HOME:TOKEN@HOST:PORT/NAME/...     from `forebay.ray.share`

NAME is the shared folder's or file's own name. HOME stands for the Ray node and the folder above.
"""

import base64
import os
import re
from contextlib import suppress
from typing import NamedTuple

import xxhash

from forebay._errors import SourceError
from forebay._process import ray_node
from forebay.storage.files import decode, encode
from forebay.storage.patterns import is_junk

SCHEME = "forebay"
PROTOCOL = "v1"  # Begins the path of every request.
SEAL_DIGITS = 16
# A link that the server will not follow is listed with this version, so that it is an error only
# for a reader that takes a file of its name.
LINK_VERSION = "link out of the share"
TOKEN = re.compile(r"[\w.~-]+", re.ASCII)


class ShareAddress(NamedTuple):
    """The part of a share's URL between the scheme and the name: its server and its login."""

    server: str  # HOST:PORT
    token: str
    seal: str = ""  # Lets the serving Ray node know the share as its own.
    parent: str = ""  # The folder on that node that holds what is shared.

    @classmethod
    def parse(cls, text: str) -> "ShareAddress":
        login, _, server = text.rpartition("@")
        coded, _, token = login.rpartition(":")
        home = ""
        with suppress(ValueError):  # With a damaged HOME, the files are read from the server.
            home = decode(base64.urlsafe_b64decode(coded + "=="))
        return cls(server, token, home[:SEAL_DIGITS], home[SEAL_DIGITS:])

    def url(self, name: str, node: str = "") -> str:
        home = encode(self._seal(name, node) + self.parent) if node else b""
        login = f"{base64.urlsafe_b64encode(home).decode().rstrip('=')}:{self.token}".lstrip(":")
        return f"{SCHEME}://{login}@{self.server}/{name}"

    def is_here(self, name: str) -> bool:
        """Whether this process is on the Ray node that serves `name`."""
        return bool(self.seal) and self.seal == self._seal(name, ray_node())

    def _seal(self, name: str, node: str) -> str:
        """A hash of the whole URL, so that a mistyped one also fails on the serving node."""
        return xxhash.xxh3_64_hexdigest(encode(f"{node} {self.token} {self.parent}/{name}"))

    def __repr__(self) -> str:
        return f"ShareAddress({self.server!r})"


def join_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve_within(root: str, path: str) -> str | None:
    """The real path, unless links or `..` take it out of `root`, which is a real path."""
    real = os.path.realpath(path)
    return real if real == root or real.startswith(f"{root}/") else None


def is_listed(root: str, folder: str, links: list[str], path: str, is_folder: bool) -> bool:
    """Whether a listing of `folder` takes `path`. Links that a user would miss go in `links`."""
    whole = f"{folder}/{path}"
    if os.path.islink(whole) and not (resolve_within(root, whole) and os.path.exists(whole)):
        links += [] if is_junk(path) else [path]
        return False
    return not (is_folder and is_junk(path))


def link_error(url: str) -> SourceError:
    return SourceError(
        f"{url} is a link that leads nowhere or out of the share. Share a folder that also holds "
        "what it points to, or name a folder or pattern without it."
    )
