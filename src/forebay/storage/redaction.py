"""Remove secrets from what is shown or stored. Every path and URL in a message passes through here.

A mistyped URL cannot be parsed, so these rules go by what the text looks like. In doubt they hide
too much.
"""

import ipaddress
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

HIDDEN = "..."
SHORTEST_SECRET = 4  # Replacing a shorter text would garble the message that holds it.

# In these stores a `?` may be a pattern or part of a name, so only a field of a secret is cut off.
_KEYED_SCHEMES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "forebay"}
# Here a name with no password before the `@` is a container or a user, and never a token.
_NAMED_SCHEMES = {"az", "abfs", "abfss", "ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs"}
_WEB_SCHEMES = {"http", "https"}
_BUCKET_SCHEMES = {"s3", "s3a", "gs", "gcs"}  # Their hosts have no port.

_SECRET_NAME = r"sig|token|key|secret|pass|pwd|cred|auth|sas|jwt|cookie|connection_string"
_SECRET_FIELD = re.compile(rf"(?i)(?:[?&;#]|%3F|%26)[\w.-]*(?:{_SECRET_NAME})[\w.-]*(?:=|%3D)")
_ANY_FIELD = re.compile(r"\?[\w.%-]+=")
_SCHEME = re.compile(r"""[\s"'<]*([A-Za-z][\w+.-]*):/+""")
_HOST = re.compile(r"(?:[^:\[\]]*|\[[^\]]*\])(?::\d{0,5})?")
_LOGIN_THEN_HOST = re.compile(r":.*@|@[\w.-]+:\d|@[\w-]+\.[\w.-]+/", re.DOTALL)
_LATER_HOST = re.compile(r"@[\w.:\[\]-]+/")


def redact(source: str) -> str:
    """A path or URL without its password, token or signature, however it was mistyped."""
    scheme = _SCHEME.match(source)
    if scheme is None:
        return redact_path(source)
    name = scheme[1].lower()
    rest = _without_login(name, _without_query(name, source[scheme.end() :]))
    return scheme[0] + (rest.partition("?")[0] if name in _WEB_SCHEMES else rest)


def redact_path(path: str) -> str:
    """A local path without secrets. The part that does not exist may be a mistyped URL."""
    if "@" not in path and ":" not in path and _without_query("", path) == path:
        return path
    existing = path
    while existing and not os.path.lexists(existing):
        existing = existing.rpartition("/")[0]
    if existing == path or os.path.isfile(existing):  # The rest is then a member of an archive.
        return path
    rest = path[len(existing) :]
    if scheme := _SCHEME.search(rest):
        return existing + rest[: scheme.start()] + redact(rest[scheme.start() :])
    address = _without_query("", rest)
    if ":" in address and "@" in rest[len(address) :]:  # The `?` may be inside a password.
        return f"{existing}{address.partition(':')[0]}:{HIDDEN}"
    rest = address
    if _LOGIN_THEN_HOST.search(rest):
        rest = f"{'/' if rest.startswith('/') else ''}{HIDDEN}@{rest.rpartition('@')[2]}"
    return existing + rest


def redact_message(message: str, secrets: Iterable[str] = ()) -> str:
    """Another library's message, without the secrets in its URLs or any of `secrets`."""
    for secret in sorted(secrets, key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, message)
    return re.sub(r"\S+", lambda word: redact(word[0]), message)


def secrets_in(host: str, options: Mapping[str, object]) -> set[str]:
    """The secrets in a URL's `user:password@host` and in storage options."""
    password = host.rpartition("@")[0].partition(":")[2]
    found = {password, unquote(password), *_secret_values(options)}
    return {secret for secret in found if len(secret) >= SHORTEST_SECRET}


def _secret_values(options: Mapping[str, object], all_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_secret = all_secret or bool(re.search(f"(?i){_SECRET_NAME}|header", str(name)))
        if isinstance(value, Mapping):
            yield from _secret_values(value, is_secret)
        elif isinstance(value, str) and is_secret and not value.endswith(".json"):  # A key file.
            yield from value.split()


def _without_query(scheme: str, rest: str) -> str:
    if "=" not in rest and "%" not in rest:  # Quick, since every sample's URL comes here.
        return rest
    field = _SECRET_FIELD.search(rest)
    if field is None and scheme not in _KEYED_SCHEMES:
        field = _ANY_FIELD.search(rest)
    if field is not None:
        first = _ANY_FIELD.search(rest, 0, field.start()) or field
        rest = rest[: first.start()]
    return rest


def _without_login(scheme: str, rest: str) -> str:
    """What follows the scheme, without its login. A password may hold a `/` or an `@`."""
    authority, slash, path = rest.partition("/")
    login, at, host = authority.rpartition("@")
    if not at and ":" not in host:
        return rest
    if at and scheme in _NAMED_SCHEMES and ":" not in authority:
        return rest
    is_bucket = scheme in _BUCKET_SCHEMES
    is_host = bool(_HOST.fullmatch(host)) and not (is_bucket and ":" in host)
    if "@" in path and (not is_host or is_bucket or _may_be_password(host, path)):
        return f"{HIDDEN}@{path.rpartition('@')[2]}"
    if not is_host:
        return HIDDEN
    if scheme in _NAMED_SCHEMES and at and ":" not in login:
        return rest
    return host + slash + path


def _may_be_password(host: str, path: str) -> bool:
    """Whether `host` may be the start of a login that ends in `path`, as in `me:12/34@host/`."""
    name = host.rpartition(":")[0] or host
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name != "localhost" and bool(_LATER_HOST.search(path))
    return False
