"""S3 and its look-alikes, signed in to as the `aws` tool would."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from os import getenv
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from forebay._errors import ForebayError
from forebay._extras import require
from forebay.storage.clouds.buckets.bucket import Bucket
from forebay.storage.clouds.buckets.signing import BucketRequest, sign_for_s3
from forebay.storage.clouds.common.http import HttpClient
from forebay.storage.clouds.common.logins import (
    GIVEN,
    UNSIGNED,
    FixedCredentials,
    RenewedCredentials,
    Way,
    Ways,
    make_logins,
    summary,
)
from forebay.storage.clouds.common.options import (
    CONNECT_SECONDS,
    checked_endpoint,
    is_true,
    normalize,
    take_client_options,
)
from forebay.storage.faults import Fault, FaultKind

KEYS = ("access_key_id", "secret_access_key", "session_token")
ROLE = (
    *("web_identity_token_file", "container_credentials_relative_uri"),
    *("container_credentials_full_uri", "container_authorization_token_file"),
    *("role_arn", "role_session_name", "sts_endpoint", "metadata_endpoint", "imdsv1_fallback"),
)
NAMES = (
    *KEYS,
    *ROLE,
    *("profile", "endpoint", "region", "skip_signature", "credential_provider", "request_payer"),
    *("addressing_style", "virtual_hosted_style_request", "s3_express", "unsigned_payload"),
    *("server_side_encryption", "sse_customer_key_base64", "sse_kms_key_id"),
)
ALIASES = {
    **dict.fromkeys(("key", "username", "access_key"), "access_key_id"),
    **dict.fromkeys(("secret", "password", "secret_key"), "secret_access_key"),
    **dict.fromkeys(("region_name", "default_region"), "region"),
    **dict.fromkeys(("endpoint_url_s3", "endpoint_override"), "endpoint"),
    "token": "session_token",
    "profile_name": "profile",
    "requester_pays": "request_payer",
}
DIRECTIONS = {"n": "north", "s": "south", "e": "east", "w": "west", "c": "central"}
METADATA_SECONDS = 1  # As the `aws` tool waits. Behind a hop limit, no token ever comes.


class Profile:
    """A profile in ~/.aws, read by botocore: keys, SSO, a role or a credential process."""

    def __init__(self, name: str | None) -> None:
        botocore = require("botocore.session", "s3", "Reading an AWS profile")
        from botocore.configprovider import ConfiguredEndpointProvider

        self.name = name or "default"
        self._session = session = botocore.Session(profile=name)
        self.settings: dict[str, Any] = session.get_scoped_config()
        self.endpoint = ConfiguredEndpointProvider(
            session.full_config, self.settings, "s3"
        ).provide()

    def sign_in(self) -> RenewedCredentials | None:
        """A provider of the profile's credentials, or None if it has none."""
        from botocore.config import Config
        from botocore.utils import JSONFileCache

        brisk = Config(connect_timeout=CONNECT_SECONDS, retries={"total_max_attempts": 2})
        self._session.set_default_client_config(brisk)
        chain = self._session.get_component("credential_provider")
        chain.remove("env")  # `S3` has already looked at the variables.
        chain.remove("iam-role")  # `S3` asks the metadata service only after a refusal.
        if "mfa_serial" in self.settings:  # Nobody can type a code here: reuse the tool's sign-in.
            roles = chain.get_provider("assume-role")
            roles.cache = JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))
            roles._prompter = _no_prompt
        if (found := chain.load_credentials()) is None:
            return None
        # Roles and SSO read the environment when first used, so use them now.
        found.get_frozen_credentials()

        def reload() -> Any:
            """This also rereads a credentials file that another tool keeps fresh."""
            nonlocal found
            chain.get_provider("assume-role")._visited_profiles = []
            found = chain.load_credentials() or found
            return found

        return _from_botocore(reload, found)


def _from_botocore(load: Callable[[], Any], found: Any = None) -> RenewedCredentials:
    """A provider of botocore's credentials. `load` gives them if they are lacking or rejected."""

    def fetch(rejected: bool) -> dict[str, Any]:
        nonlocal found
        if rejected or found is None:
            found = load()
        if found is None:
            raise RuntimeError("the metadata service gave no role")
        key, secret, token = found.get_frozen_credentials()[:3]
        return {"access_key_id": key, "secret_access_key": secret, "token": token}

    return RenewedCredentials(fetch)


def _container_role(options: dict[str, Any]) -> Way | None:
    """The login of a web identity or of a container's endpoint, if one is set."""
    given = {f"AWS_{name.upper()}": options[name] for name in ROLE if name in options}
    env = {name: value for name, value in (os.environ | given).items() if value}
    if env.keys() & {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"}:
        return {}
    if "AWS_CONTAINER_CREDENTIALS_FULL_URI" not in env:
        return None
    if "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE" in env:
        return {}
    # Without a token file, obstore would pass over the endpoint and ask for the machine's role.
    botocore = require("botocore.credentials", "s3", "Signing in with this container's role")
    return _from_botocore(botocore.ContainerProvider(env).load)


def _instance_role(options: dict[str, Any]) -> Way:
    """The login of the machine's role.

    botocore is preferred, since obstore gives up when a token request gets no reply.
    """
    env = dict(os.environ)
    endpoint = options.get("metadata_endpoint") or env.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    endpoint = endpoint or env.get("AWS_METADATA_ENDPOINT")
    if not find_spec("botocore"):
        return {"metadata_endpoint": endpoint.rstrip("/")} if endpoint else {}
    version_1 = options.get("imdsv1_fallback", not is_true(env.get("AWS_EC2_METADATA_V1_DISABLED")))
    config = {
        "ec2_metadata_service_endpoint": endpoint,
        "ec2_metadata_v1_disabled": not is_true(version_1),
    }

    def load() -> Any:
        from botocore.credentials import InstanceMetadataProvider
        from botocore.utils import InstanceMetadataFetcher

        fetcher = InstanceMetadataFetcher(METADATA_SECONDS, num_attempts=2, env=env, config=config)
        return InstanceMetadataProvider(fetcher).load()

    return _from_botocore(load)


def _region_of_zone(bucket: str) -> str | None:
    """The region in a directory bucket's name: us-west-2 for `data--usw2-az1--x-s3`."""
    zone = re.search(r"--([a-z]{2})(g?)([nsewc]{1,2})(\d+)(-[a-z0-9]+)+--x-s3$", bucket)
    if not zone:
        return None
    direction = "".join(DIRECTIONS[letter] for letter in zone[3])
    return f"{zone[1]}{'-gov' if zone[2] else ''}-{direction}-{zone[4]}"


def _no_prompt(prompt: str) -> str:
    raise RuntimeError("the profile needs an MFA code: run any aws command with it first")


def _load_profile(options: dict[str, Any]) -> Profile | None:
    """The profile in force, or None without importing botocore when there is none."""
    name = options.get("profile") or getenv("AWS_PROFILE") or getenv("AWS_DEFAULT_PROFILE") or None
    config = Path(getenv("AWS_CONFIG_FILE", "~/.aws/config")).expanduser()
    keys = Path(getenv("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser()
    settled = "endpoint" in options and ("access_key_id" in options or options["skip_signature"])
    if "profile" not in options and (settled or not (name or config.exists() or keys.exists())):
        return None
    try:
        return Profile(name)
    except ForebayError:
        # Without botocore, go on only if the files hold nothing that would be missed.
        text = "".join(file.read_text() for file in (config, keys) if file.exists())
        keyed = (
            "access_key_id" in options or getenv("AWS_ACCESS_KEY_ID") or options["skip_signature"]
        )
        missed = "endpoint_url" if keyed else "endpoint_url|access_key|sso_|role_arn|_process"
        if name or re.search(missed, text):
            raise
        return None


class S3(Bucket):
    """A bucket of S3, or of a store that speaks its API."""

    how_to_sign_in = (
        "Sign in (`aws sso login`, `aws configure`) as someone who may read it, "
        'or pass storage_options={"anon": True} for a public bucket.'
    )

    def __init__(self, bucket: str, given: Mapping[str, Any]) -> None:
        options = normalize(given, NAMES, ALIASES)
        keyed = options.keys() & {"access_key_id", "profile", "credential_provider"}
        anonymous = options.get("skip_signature", not keyed and getenv("AWS_SKIP_SIGNATURE"))
        options["skip_signature"] = is_true(anonymous)
        profile = _load_profile(options)
        settings = profile.settings if profile else {}

        endpoint = (
            getenv("AWS_ENDPOINT_URL_S3") or getenv("AWS_ENDPOINT_URL") or getenv("AWS_ENDPOINT")
        )
        endpoint = endpoint or (profile.endpoint if profile else None)
        ignore = settings.get("ignore_configured_endpoint_urls")
        if is_true(getenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", ignore)):
            endpoint = None
        endpoint = options.pop("endpoint", endpoint)
        self._custom = checked_endpoint(endpoint) if endpoint else None
        region = getenv("AWS_REGION") or getenv("AWS_DEFAULT_REGION") or settings.get("region")
        self._region: str = options.pop("region", region) or "us-east-1"
        if authority := getenv("AWS_CA_BUNDLE") or settings.get("ca_bundle"):
            options.setdefault("verify", authority)
        style = options.pop("addressing_style", settings.get("s3", {}).get("addressing_style"))
        self._virtual = is_true(options.pop("virtual_hosted_style_request", style == "virtual"))
        if bucket.endswith("--x-s3") and not endpoint:
            options.setdefault("s3_express", True)
            # The region is part of the host's name, so no store would answer to correct it.
            self._region = _region_of_zone(bucket) or self._region
        if "sse_customer_key_base64" in options:  # obstore ignores the key without this.
            options.setdefault("server_side_encryption", "sse-c")

        self.seeks = not is_true(options.get("s3_express"))
        super().__init__(bucket, self._custom or self._aws(""), take_client_options(options))
        self._ways = self._ways_in(options, profile)
        self._options = options
        self._moving = asyncio.Lock()
        self._moved: bool | None = None
        self._connect()

    @staticmethod
    def _ways_in(options: dict[str, Any], profile: Profile | None) -> Ways:
        """The ways to sign in, in the order to try them. Takes what it uses out of `options`."""
        keys = [options.pop(name, None) for name in KEYS]
        named = options.pop("profile", None)
        provider = options.pop("credential_provider", None)
        if options.pop("skip_signature"):
            return UNSIGNED
        if provider:
            return {GIVEN: provider}
        who = GIVEN
        if not any(keys) and not named:
            keys = [getenv(f"AWS_{name.upper()}") for name in KEYS]
            who = "AWS_ACCESS_KEY_ID"
        if keys[0] and keys[1]:
            provider = FixedCredentials(
                access_key_id=keys[0], secret_access_key=keys[1], token=keys[2]
            )
            return {who: provider}
        if keys[0] or keys[1]:
            raise Fault("only half of an access key is set", "Give its ID and secret.")
        if profile:
            who = f"the AWS profile {profile.name!r}"
            try:
                provider = profile.sign_in()
            except Exception as error:
                cause = f"signing in failed ({summary(error)}), using {who}"
                raise Fault(cause, S3.how_to_sign_in, FaultKind.SIGN_IN) from None
            if provider:
                return {who: provider}
        if (container := _container_role(options)) is not None:
            return {"this container's role": container}
        if is_true(getenv("AWS_EC2_METADATA_DISABLED")):
            return UNSIGNED
        return {**UNSIGNED, "this machine's role": _instance_role(options)}

    def _aws(self, region: str) -> str:
        suffix = ".cn" if self._region.startswith("cn-") else ""
        return f"https://s3{region and f'.{region}'}.amazonaws.com{suffix}"

    def _connect(self) -> None:
        """Set the bucket's address and make the logins, for the region as it is now known."""
        endpoint = self._custom or self._aws(self._region)
        if self._virtual and f"://{self.bucket}." not in endpoint:
            endpoint = endpoint.replace("://", f"://{self.bucket}.")
        self._address = endpoint if self._virtual else f"{endpoint}/{self.bucket}"
        settings = {"region": self._region, "client_options": self._client_options, **self._options}
        if self.seeks or self._custom:  # obstore works out a directory bucket's address itself.
            settings["endpoint"] = settings["aws_endpoint_url_s3"] = endpoint
            settings["virtual_hosted_style_request"] = self._virtual
        self.logins = make_logins(self._ways, S3Store, self.bucket, settings)

    def sign(self, request: BucketRequest, credentials: Mapping[str, Any]) -> BucketRequest:
        headers = request.headers
        if is_true(self._options.get("request_payer")):
            headers["x-amz-request-payer"] = "requester"
        if request.key and (key := self._options.get("sse_customer_key_base64")):
            digest = hashlib.md5(base64.b64decode(key), usedforsecurity=False).digest()
            customer = "x-amz-server-side-encryption-customer"
            headers[f"{customer}-algorithm"] = "AES256"
            headers[f"{customer}-key"] = key
            headers[f"{customer}-key-md5"] = base64.b64encode(digest).decode()
        return sign_for_s3(request, credentials, self._region) if credentials else request

    def machine_provider(self) -> RenewedCredentials:
        botocore = require("botocore.session", "s3", "Reading this name with a machine's role")
        return _from_botocore(botocore.Session().get_credentials)

    async def relocate(self) -> bool:
        async with self._moving:
            if self._moved is None:
                self._moved = await asyncio.to_thread(self._move)
            return self._moved

    def _move(self) -> bool:
        """Ask for the bucket's region directly, since obstore drops the header that names it."""
        url = self._address
        with HttpClient(url, self._client_options).open("HEAD", url, {}, redirect=False) as reply:
            region = reply.headers.get("x-amz-bucket-region", "")
        if region == self._region or not re.fullmatch(r"[\w-]+", region):
            return False
        self._region = region
        self._connect()
        return True
