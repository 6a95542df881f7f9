"""Turn a path or URL into a place and a key in that place."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import cloudpickle

from forebay._errors import SourceError
from forebay._process import ray_node
from forebay.storage.files import CLOUD_VARIABLES, Place
from forebay.storage.redaction import redact
from forebay.storage.shares import SCHEME, ShareAddress

URL = re.compile(r"([A-Za-z][\w+.-]+)://([^/]*)/?(.*)", re.DOTALL)
_S3 = ("s3", "s3a")
_AZURE = ("az", "abfs", "abfss")
_ACCESS_SIGNATURE = re.compile(r"\?((?:\w+=[^&]*&)*sig=.*)")

_Login = tuple[tuple[str, str], ...]  # Storage options, as pairs.


def split(source: str) -> tuple[Place, str]:
    """A source's place and key, for messages. The place holds no options, so it cannot be read."""
    if not (match := URL.match(source)):
        return Place("file"), source.rstrip("/")
    scheme = match[1].lower()
    bucket = ShareAddress.parse(match[2]).server if scheme == SCHEME else match[2]
    return Place(scheme, bucket), match[3].rstrip("/")


class Places:
    """Makes places that hold these storage options and the cloud variables as they are now.

    A new `nonce` makes the fetcher connect afresh, reading ~/.aws and the like.
    """

    def __init__(self, options: Mapping[str, Any], nonce: bytes) -> None:
        self._options = dict(options)
        self._nonce = nonce
        self._variables = {k: v for k, v in os.environ.items() if k.startswith(CLOUD_VARIABLES)}
        self._access: dict[tuple[ShareAddress | None, _Login], bytes] = {}

    def locate(self, source: str) -> tuple[Place, str]:
        """A source's place and key.

        On the Ray node that serves it, a share is a local place whose `bucket` is the share's root.
        """
        source, login = _take_login(source)
        place, key = split(source)
        if place.local:
            return place, key
        address = ShareAddress.parse(source.split("/")[2]) if place.scheme == SCHEME else None
        if address is not None and address.is_here(name := key.partition("/")[0]):
            root = os.path.realpath(f"{address.parent}/{name}")
            return Place("file", root), f"{address.parent}/{key}"
        if (address, login) not in self._access:
            options = self._options | dict(login)
            if address is not None:
                options["token"] = address.token or options.get("token")
                options["shared_from"] = address.parent if address.seal else None
            self._access[address, login] = cloudpickle.dumps(
                (options, self._variables, self._nonce)
            )
        return place._replace(access=self._access[address, login]), key


def _take_login(source: str) -> tuple[str, _Login]:
    """A bucket's URL without the keys or the signature that it holds, and those as options."""
    scheme, separator, rest = source.partition("://")
    scheme = scheme.lower()
    authority = rest.partition("/")[0]
    if scheme in _AZURE and (signature := _ACCESS_SIGNATURE.search(source)):
        return _take_login(source[: signature.start()])[0], (("sas_token", signature[1]),)
    if not separator or scheme not in (*_S3, *_AZURE, "gs", "gcs"):
        return source, ()
    login, _, host = authority.rpartition("@")
    key, _, secret = login.partition(":")
    if scheme in _S3 and secret:
        keys = ("access_key_id", unquote(key)), ("secret_access_key", unquote(secret))
        return f"{scheme}://{host}{rest[len(authority) :]}", keys
    if ":" in (login if scheme in _AZURE and login else authority):
        raise SourceError(
            f"cannot open {redact(source)}: that is no bucket's name. Give credentials in "
            "storage_options, and not in the URL."
        )
    return source, ()


def missing(place: Place, key: str) -> str:
    """The message for a source that does not exist."""
    message = f"found no file at {place.url(key)}. Check the path and its spelling."
    if place.local and not place.bucket and ray_node():
        message += (
            " If it is on another node of the Ray cluster, read the URL that "
            "forebay.ray.share(path) returns instead."
        )
    return message
