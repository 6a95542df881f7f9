"""Google's access tokens for a user's login and for a machine, with no library of Google's."""

import json
from collections.abc import Mapping
from contextlib import suppress
from os import getenv
from typing import Any
from urllib.parse import urlencode

from forebay.storage.clouds.common.http import HttpClient
from forebay.storage.clouds.common.logins import RenewedCredentials, renewed_token

LOGIN_SERVER = "https://oauth2.googleapis.com/token"
METADATA_PATH = "/computeMetadata/v1/instance/service-accounts/default/token"
METADATA_CONNECT_SECONDS = 1  # The service is on the machine's own host, or nowhere.
METADATA_READ_SECONDS = 15
RENEW_SECONDS_EARLY = 240  # The metadata service has a new token five minutes before the expiry.


def user_tokens(login: Mapping[str, Any], client_options: Mapping[str, Any]) -> RenewedCredentials:
    """Tokens for the login that `gcloud auth application-default login` has saved."""
    url = login.get("token_uri", LOGIN_SERVER)
    client = HttpClient(url, client_options)
    fields = {name: login[name] for name in ("client_id", "client_secret", "refresh_token")}
    form = urlencode({"grant_type": "refresh_token", **fields})
    headers = {"Content-Type": "application/x-www-form-urlencoded"}

    def ask() -> tuple[str, float]:
        with client.open("POST", url, headers, body=form) as reply:
            return _granted(reply.status, reply.read())

    return renewed_token(ask)


def machine_tokens() -> RenewedCredentials:
    """Tokens from the metadata service, tried by name and then by address, with no proxy."""
    name = getenv("GCE_METADATA_HOST") or getenv("GCE_METADATA_ROOT") or "metadata.google.internal"
    address = getenv("GCE_METADATA_IP") or "169.254.169.254"

    def ask_at(host: str) -> tuple[str, float]:
        import urllib3

        reply = urllib3.request(
            "GET",
            f"http://{host}{METADATA_PATH}",
            headers={"Metadata-Flavor": "Google"},
            timeout=urllib3.Timeout(METADATA_CONNECT_SECONDS, METADATA_READ_SECONDS),
            retries=False,
        )
        return _granted(reply.status, reply.data)

    def ask() -> tuple[str, float]:
        from urllib3.exceptions import HTTPError

        with suppress(HTTPError):
            return ask_at(name)
        return ask_at(address)

    return renewed_token(ask)


def _granted(status: int, body: bytes) -> tuple[str, float]:
    """The token in a reply, and for how many seconds to use it."""
    if status != 200:
        raise RuntimeError(f"HTTP {status}")
    granted = json.loads(body)
    return granted["access_token"], granted.get("expires_in", 0) - RENEW_SECONDS_EARLY
