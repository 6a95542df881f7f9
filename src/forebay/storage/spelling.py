"""Spell a source in one way, whether it was pasted, read from a file or passed through a `Path`."""

import os
import re

from forebay._settings import absolute_path
from forebay.storage.files import WEB
from forebay.storage.places import URL

_WRAPPING = " \t\r\n\ufeff\"'<>"
# `pathlib` leaves one slash after the scheme.
_ONE_SLASH = re.compile(r"(?i)(https?|s3a?|gs|gcs|az|abfss?|hf|forebay|s?ftp):/(?!/)")
_HOST = r"(?:[\w.-]+|\[[\w:.]+\])(?::\d{1,5})?"
_HOST_THEN_QUERY = re.compile(rf"((?:[^/?#@]*@)?{_HOST})(\?[\w.%-]+=.*)", re.DOTALL)
_LOGIN_THEN_HOST = re.compile(rf"(.*)@({_HOST}/.*)", re.DOTALL)


def respell(source: str) -> str:
    """A well-formed URL, or an absolute path. A local file of this very name wins over a URL."""
    source = source.removeprefix("file://")
    if URL.match(source):
        return _respell_url(re.sub(r"\r?\n\Z", "", source))
    unwrapped = source.strip(_WRAPPING)
    if one_slash := _ONE_SLASH.match(unwrapped):
        unwrapped = f"{one_slash[1]}://{unwrapped[one_slash.end() :]}"
    if URL.match(unwrapped) and not os.path.lexists(source.partition("/")[0] or "/"):
        return respell(unwrapped)
    return absolute_path(source)


def _respell_url(url: str) -> str:
    """Escape what a password holds, so that the first `/` ends the host."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() in WEB:
        return f"{scheme}://{_respell_web(rest.rstrip())}"
    if scheme.lower() in ("s3", "s3a") and ":" in rest.partition("/")[0]:
        login, at, address = rest.rpartition("@")
        return f"{scheme}://{_escaped(login)}{at}{address}"
    return url


def _respell_web(rest: str) -> str:
    if no_path := _HOST_THEN_QUERY.fullmatch(rest):
        rest = f"{no_path[1]}/{no_path[2]}"
    if not re.fullmatch(_HOST, rest.partition("/")[0].rpartition("@")[2]):
        address, mark, query = re.split(r"(\?(?=[\w.%-]+=)|\Z)", rest, maxsplit=1)
        if login := _LOGIN_THEN_HOST.fullmatch(address):
            rest = f"{_escaped(login[1])}@{login[2]}{mark}{query}"
    authority, slash, path = rest.partition("/")
    return authority + slash + path.partition("#")[0]  # A fragment is never sent to the server.


def _escaped(login: str) -> str:
    return login.replace("/", "%2F").replace("?", "%3F").replace("#", "%23")
