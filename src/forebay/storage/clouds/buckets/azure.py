"""Azure Blob Storage, signed in to as the `az` tool would."""

from __future__ import annotations

import base64
import hmac
import shutil
import time
from collections.abc import Mapping
from email.utils import formatdate
from os import getenv
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from obstore.store import AzureStore

from forebay._extras import require
from forebay.storage.clouds.buckets.bucket import Bucket
from forebay.storage.clouds.buckets.signing import BucketRequest
from forebay.storage.clouds.common.base import FileVersion
from forebay.storage.clouds.common.logins import (
    GIVEN,
    UNSIGNED,
    FixedCredentials,
    Login,
    RenewedCredentials,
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
from forebay.storage.faults import Fault

SECRETS = ("account_key", "sas_key", "token")
IDENTITY = (  # obstore signs in with these by itself, from the options or the environment.
    *("client_secret", "federated_token_file", "use_azure_cli", "client_id", "tenant_id"),
    *("authority_host", "msi_endpoint", "object_id", "msi_resource_id", "credential_type"),
)
NAMES = (
    *SECRETS,
    *IDENTITY,
    *("account_name", "endpoint", "connection_string", "credential", "credential_provider"),
    *("skip_signature", "use_emulator", "use_fabric_endpoint", "encryption_key"),
)
ALIASES = {
    **dict.fromkeys(("key", "access_key", "master_key"), "account_key"),
    **dict.fromkeys(("account_host", "account_url"), "endpoint"),
    "account": "account_name",
    "sas_token": "sas_key",
    "bearer_token": "token",
}
VARIABLES = (
    *("account", "account_name", "key", "account_key", "access_key", "sas_token", "sas_key"),
    *("token", "endpoint", "connection_string", "use_emulator", "skip_signature"),
)
AZURE_VERSION = "2023-11-03"
SCOPE = "https://storage.azure.com/.default"
RENEW_SECONDS_EARLY = 300
EMULATOR_ACCOUNT = "devstoreaccount1"
EMULATOR_KEY = (  # Published by Microsoft, and the same in every Azurite.
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
)


class Azure(Bucket):
    """A container of Azure Blob Storage."""

    how_to_sign_in = (
        "Sign in (`az login`) with the Storage Blob Data Reader role, set AZURE_STORAGE_KEY, "
        'or pass storage_options={"anon": True} for a public container.'
    )
    seeks = False
    hides = True

    def __init__(self, bucket: str, given: Mapping[str, Any]) -> None:
        found = {name: getenv(f"AZURE_STORAGE_{name.upper()}") or None for name in VARIABLES}
        ambient, options = (_unpack(normalize(part, NAMES, ALIASES)) for part in (found, given))
        bucket, _, host = bucket.partition("@")  # container@account.dfs.core.windows.net
        account = options.get("account_name") or host.partition(".")[0]
        if account and ambient.get("account_name", account) != account:  # Not this account's keys.
            ambient = {"use_emulator": ambient.get("use_emulator")}
        place = ambient | options
        emulated = is_true(place.get("use_emulator"))
        account = account or ambient.get("account_name") or (EMULATOR_ACCOUNT if emulated else "")
        if not account and "endpoint" not in place:
            raise Fault(
                "no storage account is named",
                'Set AZURE_STORAGE_ACCOUNT, or pass storage_options={"account_name": ...}.',
            )
        if emulated:
            usual = f"{getenv('AZURITE_BLOB_STORAGE_URL', 'http://127.0.0.1:10000').rstrip('/')}/"
            usual += account
            if account == EMULATOR_ACCOUNT and not ambient.keys() & SECRETS:
                ambient["account_key"] = EMULATOR_KEY
        elif "." in host:
            usual = host.replace(".dfs.", ".blob.")
        elif is_true(options.get("use_fabric_endpoint")):
            usual = f"{account}.blob.fabric.microsoft.com"
        else:
            usual = f"{account}.blob.core.windows.net"
        endpoint = checked_endpoint(place.get("endpoint", usual))
        if not account:  # https://account.blob.core.windows.net or http://host:port/account
            address, _, path = endpoint.partition("://")[2].partition("/")
            account = path or address.partition(".")[0]

        settings = {name: options[name] for name in options.keys() & {*IDENTITY, "encryption_key"}}
        settings |= {"account_name": account, "endpoint": endpoint, "use_emulator": False}
        settings["client_options"] = take_client_options(options)
        super().__init__(bucket, endpoint, settings["client_options"])
        self._account = account
        ways = _named(options, GIVEN) or _named(ambient, "the AZURE_STORAGE_ variables") or _found()
        self.logins = make_logins(ways, AzureStore, bucket, settings)

    def sign(self, request: BucketRequest, credentials: Mapping[str, Any]) -> BucketRequest:
        """Sign with a token, a shared access signature or the account's key, if there is one."""
        own = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": AZURE_VERSION}
        headers = request.headers | own
        query = dict(request.query)
        if "token" in credentials:
            headers["Authorization"] = f"Bearer {credentials['token']}"
        elif "sas_token" in credentials:
            query |= parse_qsl(credentials["sas_token"])
        elif "access_key" in credentials:
            # The standard headers have fixed lines, of which only the last, Range, is used here.
            lines = [request.method, *[""] * 10, headers.get("Range", "")]
            lines += [f"{name}:{value}" for name, value in own.items()]
            lines.append(f"/{self._account}{urlsplit(request.url).path}")
            lines += [f"{name}:{value}" for name, value in sorted(query.items())]
            key = base64.b64decode(credentials["access_key"])
            signature = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256"))
            headers["Authorization"] = f"SharedKey {self._account}:{signature.decode()}"
        return request._replace(query=query, headers=headers)

    def machine_provider(self) -> RenewedCredentials:
        identity = require("azure.identity", "azure", "Reading this name from Azure")
        return _renewing(identity.DefaultAzureCredential())

    async def list_directly(
        self, login: Login, prefix: str, marker: str
    ) -> tuple[list[FileVersion], str]:
        query = {"restype": "container", "comp": "list", "prefix": prefix}
        query |= {"marker": marker} if marker else {}
        page = await self._list_page(login, query)
        entries = []
        for blob in page.iterfind("Blobs/Blob"):
            name = blob.findtext("Name", "")
            name = name if blob.find("Name[@Encoded='true']") is None else unquote(name)
            size = int(blob.findtext("Properties/Content-Length", "0"))
            if blob.findtext("Properties/ResourceType") != "directory":
                entries.append(
                    FileVersion(name, size, blob.findtext("Properties/Etag", "").strip('"'))
                )
        return entries, page.findtext("NextMarker", "")


def _unpack(options: dict[str, Any]) -> dict[str, Any]:
    """`options` with the fields of their connection string as options of their own."""
    pairs = (part.partition("=") for part in options.pop("connection_string", "").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if "endpointsuffix" in fields and "accountname" in fields:
        host = f"{fields['accountname']}.blob.{fields['endpointsuffix']}"
        protocol = fields.get("defaultendpointsprotocol", "https")
        fields.setdefault("blobendpoint", f"{protocol}://{host}")
    names = {
        "accountname": "account_name",
        "accountkey": "account_key",
        "sharedaccesssignature": "sas_key",
        "blobendpoint": "endpoint",
        "usedevelopmentstorage": "use_emulator",
    }
    return {names[name]: value for name, value in fields.items() if name in names} | options


def _named(options: dict[str, Any], who: str) -> Ways:
    """The login that `options` name, if any."""
    if is_true(options.get("skip_signature")):
        return UNSIGNED
    provider = options.get("credential_provider")
    credential = options.get("credential")
    if isinstance(credential, str):
        options = {"sas_key" if "sig=" in credential else "account_key": credential}
    elif credential:
        provider = _renewing(credential)
    for name, field in zip(SECRETS, ("access_key", "sas_token", "token"), strict=True):
        if name in options and not provider:
            provider = FixedCredentials(**{field: options[name].lstrip("?")})
    if provider:
        return {who: provider}
    return {who: {}} if options.keys() & IDENTITY else {}


def _found() -> Ways:
    """The logins to try when the user names none."""
    if getenv("AZURE_CLIENT_SECRET") or getenv("AZURE_FEDERATED_TOKEN_FILE"):
        return {"the application in AZURE_CLIENT_ID": {}}
    if getenv("AZURE_CLIENT_CERTIFICATE_PATH"):
        identity = require("azure.identity", "azure", "Signing in to Azure with a certificate")
        return {"AZURE_CLIENT_CERTIFICATE_PATH": _renewing(identity.EnvironmentCredential())}
    ways = dict(UNSIGNED)
    if Path(getenv("AZURE_CONFIG_DIR", "~/.azure")).expanduser().exists() and shutil.which("az"):
        ways["the account of `az login`"] = {"use_azure_cli": True}
    return {**ways, "this machine's managed identity": {}}


def _renewing(credential: Any) -> RenewedCredentials:
    """A provider around an azure-identity credential, some of which keep no cache."""

    def ask() -> tuple[str, float]:
        token = credential.get_token(SCOPE)
        return token.token, token.expires_on - time.time() - RENEW_SECONDS_EARLY

    return renewed_token(ask)
