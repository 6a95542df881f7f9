"""Google Cloud Storage, signed in to as `gcloud` or Google's own libraries would."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Mapping
from os import getenv
from pathlib import Path
from typing import Any

from obstore.store import GCSStore

from forebay._errors import ForebayError
from forebay._extras import require
from forebay.storage.clouds.buckets.bucket import Bucket
from forebay.storage.clouds.buckets.google_tokens import machine_tokens, user_tokens
from forebay.storage.clouds.buckets.signing import BucketRequest
from forebay.storage.clouds.common.logins import (
    ANONYMOUS,
    GIVEN,
    FixedCredentials,
    Login,
    RenewedCredentials,
    Way,
    Ways,
    make_logins,
    renewed_token,
)
from forebay.storage.clouds.common.options import (
    checked_endpoint,
    is_true,
    normalize,
    take_client_options,
)
from forebay.storage.faults import REFUSALS, Fault

NAMES = (
    "token",
    "bearer_token",
    "credential_provider",
    "endpoint",
    "skip_signature",
    "project",
    "requester_pays",
)
ALIASES = {
    **dict.fromkeys(("service_account", "service_account_path", "service_account_key"), "token"),
    **dict.fromkeys(("application_credentials", "credentials"), "token"),
    "base_url": "endpoint",
}
VARIABLES = (
    *("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "GOOGLE_APPLICATION_CREDENTIALS",
)
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
GCLOUD_SECONDS = 240  # The tool hands out a cached token only while it has longer than this left.

# The provider is never called. It keeps obstore from reading a key file that it cannot parse.
_UNSIGNED: Ways = {
    ANONYMOUS: {"skip_signature": True, "credential_provider": FixedCredentials(token="none")}
}


class GCS(Bucket):
    """A bucket of Google Cloud Storage, read through its XML API."""

    how_to_sign_in = (
        "Sign in (`gcloud auth application-default login`) as someone who may read it, "
        'or pass storage_options={"anon": True} for a public bucket.'
    )
    caches = True

    def __init__(self, bucket: str, given: Mapping[str, Any]) -> None:
        options = normalize(given, NAMES, ALIASES)
        endpoint = options.get("endpoint") or getenv("GOOGLE_BASE_URL")
        emulator = None if endpoint else getenv("STORAGE_EMULATOR_HOST")
        endpoint = checked_endpoint(
            emulator or endpoint or "storage.googleapis.com", "http" if emulator else "https"
        )
        client = take_client_options(options)
        headers = dict(client.get("default_headers", {}))
        if payer := options.get("requester_pays"):
            project = options.get("project") or getenv("GOOGLE_CLOUD_PROJECT", "")
            headers["x-goog-user-project"] = project if payer is True else payer
        super().__init__(bucket, endpoint, {**client, "default_headers": headers})

        ways = _ways_in(options, client, bool(emulator))

        def logins(headers: dict[str, str]) -> list[Login]:
            own = {**client, "default_headers": headers}
            settings = {"base_url": endpoint, "client_options": own}
            return make_logins(ways, GCSStore, bucket, settings)

        # Unless we accept gzip, GCS unpacks gzip-encoded files on the fly and ignores ranges. But
        # obstore cannot parse a packed listing, so files are read through stores of their own.
        # Nor can it parse a packed token, so no login leaves a token request to obstore.
        pairs = zip(logins(headers), logins({**headers, "Accept-Encoding": "gzip"}), strict=True)
        self.logins = [login._replace(reader=reader.store) for login, reader in pairs]

    def sign(self, request: BucketRequest, credentials: Mapping[str, Any]) -> BucketRequest:
        if credentials:
            request.headers["Authorization"] = f"Bearer {credentials['token']}"
        return request

    def machine_provider(self) -> Any:
        """Only a service account's key is left to obstore, and only without google-auth."""
        raise ForebayError("With a service account's key, that needs `pip install google-auth`.")

    async def past_caches(self, login: Login, key: str) -> dict[str, str]:
        """A query that names the file's generation, taken from a listing, which is never cached.

        A user who may not list gets a query that no cache has seen.
        """
        query = {"list-type": "2", "prefix": key, "max-keys": "1", "encoding-type": "url"}
        try:
            page = await self._list_page(login, query)
        except Fault as fault:
            if fault.kind not in REFUSALS:
                raise
        else:
            # If the first key is only a longer one, the file is gone, and has no such generation.
            if generation := page.findtext("{*}Contents/{*}Generation"):
                return {"generation": generation}
        return {"fresh": uuid.uuid4().hex}


def _ways_in(options: dict[str, Any], client: Mapping[str, Any], emulated: bool) -> Ways:
    """The ways to sign in, in the order to try them."""
    token = options.get("token")
    if is_true(options.get("skip_signature")) or token == "anon":
        return _UNSIGNED
    if "credential_provider" in options:
        return {GIVEN: options["credential_provider"]}
    if "bearer_token" in options:
        return {GIVEN: FixedCredentials(token=options["bearer_token"])}
    if token not in (None, "google_default", "cloud"):
        return {GIVEN: _with_key(token, client)}
    if emulated or is_true(getenv("GOOGLE_SKIP_SIGNATURE")):
        return _UNSIGNED
    for name in VARIABLES:
        if key := getenv(name):
            return {name: _with_key(key, client)}
    gcloud = Path(getenv("CLOUDSDK_CONFIG", "~/.config/gcloud")).expanduser()
    if (default := gcloud / "application_default_credentials.json").exists():
        return {"gcloud's application-default credentials": _with_key(default, client)}
    ways = dict(_UNSIGNED)
    if (gcloud / "credentials.db").exists() and (tool := shutil.which("gcloud")):
        ways["gcloud's account"] = _gcloud(tool)
    if not is_true(getenv("NO_GCE_CHECK")):
        ways["this machine's service account"] = machine_tokens()
    return ways


def _with_key(key: Any, client: Mapping[str, Any]) -> Way:
    """Sign in with a key file, its contents, an access token or google-auth credentials."""
    if isinstance(key, str) and key.startswith("ya29."):
        return FixedCredentials(token=key)
    if isinstance(key, str) and key.lstrip().startswith("{"):
        key = json.loads(key)
    elif isinstance(key, str | os.PathLike):
        key = json.loads(Path(key).expanduser().read_text())
    if isinstance(key, Mapping):
        if key.get("type") == "authorized_user":
            return user_tokens(key, client)
        try:
            auth = require("google.auth", "gcs", f"Signing in to Google as {key.get('type')}")
        except ForebayError:  # obstore signs with such a key by itself, with no request.
            if key.get("type") == "service_account":
                return {"service_account_key": json.dumps(key)}
            raise
        key = auth.load_credentials_from_dict(dict(key), scopes=SCOPES)[0]
    request = require("google.auth.transport.requests", "gcs", "Signing in to Google").Request()

    def fetch(rejected: bool) -> dict[str, Any]:
        if rejected or not key.valid:
            key.refresh(request)
        return {"token": key.token}

    return RenewedCredentials(fetch)


def _gcloud(tool: str) -> RenewedCredentials:
    """The account of a plain `gcloud auth login`, which only the tool itself can read."""
    env = dict(os.environ)

    def ask() -> tuple[str, float]:
        command = [tool, "auth", "print-access-token", "--quiet"]
        run = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=60)
        if run.returncode:
            raise RuntimeError(run.stderr)
        return run.stdout.strip(), GCLOUD_SECONDS / 2

    return renewed_token(ask)
