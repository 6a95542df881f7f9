"""S3 and its look-alikes, signed in to as the `aws` tool would."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from forebay._errors import ForebayError
from forebay._extras import require
from forebay.storage.clouds.base import (
    ANONYMOUS,
    GIVEN,
    NO_RETRIES,
    Fixed,
    Login,
    Renewing,
    summary,
)
from forebay.storage.clouds.bucket import Bucket
from forebay.storage.clouds.http import Client
from forebay.storage.clouds.options import (
    CONNECT_SECONDS,
    checked_endpoint,
    is_true,
    normalize,
    take_client_options,
)
from forebay.storage.clouds.signing import Request, sign_for_s3
from forebay.storage.faults import Fault, Kind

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

    def sign_in(self) -> Renewing | None:
        from botocore.config import Config
        from botocore.utils import JSONFileCache

        brisk = Config(connect_timeout=CONNECT_SECONDS, retries={"total_max_attempts": 2})
        self._session.set_default_client_config(brisk)
        chain = self._session.get_component("credential_provider")
        chain.remove("env")  # `S3` has looked there already,
        chain.remove("iam-role")  # and asks the metadata service only after a refusal.
        if "mfa_serial" in self.settings:  # Nobody can type a code here: reuse the tool's sign-in.
            roles = chain.get_provider("assume-role")
            roles.cache = JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))
            roles._prompter = _no_prompt
        found = chain.load_credentials()

        def fetch(rejected: bool) -> dict[str, Any]:
            nonlocal found
            if rejected:  # This also rereads a credentials file that another tool keeps fresh.
                chain.get_provider("assume-role")._visited_profiles = []
                found = chain.load_credentials() or found
            key, secret, token = found.get_frozen_credentials()[:3]
            return {"access_key_id": key, "secret_access_key": secret, "token": token}

        if found is None:
            return None
        # Roles and SSO read the environment when first used, so use them now.
        found.get_frozen_credentials()
        return Renewing(fetch)


def _no_prompt(prompt: str) -> str:
    raise RuntimeError("the profile needs an MFA code: run any aws command with it first")


def _load_profile(options: dict[str, Any]) -> Profile | None:
    """The profile in force, or None without importing botocore when there is none."""
    env = os.environ.get
    name = options.get("profile") or env("AWS_PROFILE") or env("AWS_DEFAULT_PROFILE") or None
    config = Path(env("AWS_CONFIG_FILE", "~/.aws/config")).expanduser()
    keys = Path(env("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser()
    settled = "endpoint" in options and ("access_key_id" in options or options["skip_signature"])
    if "profile" not in options and (settled or not (name or config.exists() or keys.exists())):
        return None
    try:
        return Profile(name)
    except ForebayError:
        # Without botocore, go on only if the files hold nothing that would be missed.
        text = "".join(file.read_text() for file in (config, keys) if file.exists())
        keyed = "access_key_id" in options or env("AWS_ACCESS_KEY_ID") or options["skip_signature"]
        missed = "endpoint_url" if keyed else "endpoint_url|access_key|sso_|role_arn|_process"
        if name or re.search(missed, text):
            raise
        return None


class S3(Bucket):
    how_to_sign_in = (
        "Sign in (`aws sso login`, `aws configure`) as someone who may read it, "
        'or pass storage_options={"anon": True} for a public bucket.'
    )

    def __init__(self, bucket: str, given: Mapping[str, Any]) -> None:
        env = os.environ.get
        options = normalize(given, NAMES, ALIASES)
        keyed = options.keys() & {"access_key_id", "profile", "credential_provider"}
        anonymous = options.get("skip_signature", not keyed and env("AWS_SKIP_SIGNATURE"))
        options["skip_signature"] = is_true(anonymous)
        profile = _load_profile(options)
        settings = profile.settings if profile else {}

        endpoint = env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL") or env("AWS_ENDPOINT")
        endpoint = endpoint or (profile.endpoint if profile else None)
        ignore = settings.get("ignore_configured_endpoint_urls")
        if is_true(env("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", ignore)):
            endpoint = None
        endpoint = options.pop("endpoint", endpoint)
        self._custom = checked_endpoint(endpoint) if endpoint else None
        region = env("AWS_REGION") or env("AWS_DEFAULT_REGION") or settings.get("region")
        self._region: str = options.pop("region", region) or "us-east-1"
        if authority := env("AWS_CA_BUNDLE") or settings.get("ca_bundle"):
            options.setdefault("verify", authority)
        style = options.pop("addressing_style", settings.get("s3", {}).get("addressing_style"))
        self._virtual = is_true(options.pop("virtual_hosted_style_request", style == "virtual"))
        if bucket.endswith("--x-s3") and not endpoint:
            options.setdefault("s3_express", True)

        self.bucket, self.seeks = bucket, not is_true(options.get("s3_express"))
        self._client = take_client_options(options)
        super().__init__(self._client)
        self._ways = self._ways_in(options, profile)
        self._options = options
        self.endpoint = self._custom or self._aws(None)
        self._moving = asyncio.Lock()
        self._moved: bool | None = None
        self._connect()

    @staticmethod
    def _ways_in(options: dict[str, Any], profile: Profile | None) -> dict[str, dict[str, Any]]:
        """The settings of each login to try, by name. Takes what it uses out of `options`."""
        env = os.environ.get
        keys = [options.pop(name, None) for name in KEYS]
        named, provider = options.pop("profile", None), options.pop("credential_provider", None)
        anonymous = {ANONYMOUS: {"skip_signature": True}}
        if options.pop("skip_signature"):
            return anonymous
        if provider:
            return {GIVEN: {"credential_provider": provider}}
        who = GIVEN
        if not any(keys) and not named:
            keys, who = [env(f"AWS_{name.upper()}") for name in KEYS], "AWS_ACCESS_KEY_ID"
        if keys[0] and keys[1]:
            provider = Fixed(access_key_id=keys[0], secret_access_key=keys[1], token=keys[2])
            return {who: {"credential_provider": provider}}
        if keys[0] or keys[1]:
            raise Fault(Kind.OTHER, "only half of an access key is set", "Give its ID and secret.")
        if profile:
            who = f"the AWS profile {profile.name!r}"
            try:
                provider = profile.sign_in()
            except Exception as error:
                cause = f"signing in failed ({summary(error)}), using {who}"
                raise Fault(Kind.SIGN_IN, cause, S3.how_to_sign_in) from None
            if provider:
                return {who: {"credential_provider": provider}}
        if any(name in options or env(f"AWS_{name.upper()}") for name in ROLE[:3]):
            return {"this container's role": {}}
        if is_true(env("AWS_EC2_METADATA_DISABLED")):
            return anonymous
        if metadata := env("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            options.setdefault("metadata_endpoint", metadata.rstrip("/"))
        return {**anonymous, "this machine's role": {}}

    def _aws(self, region: str | None) -> str:
        suffix = ".cn" if self._region.startswith("cn-") else ""
        return f"https://s3{f'.{region}' if region else ''}.amazonaws.com{suffix}"

    def _address(self) -> str:
        endpoint = self._custom or self._aws(self._region)
        if self._virtual and f"://{self.bucket}." not in endpoint:
            return endpoint.replace("://", f"://{self.bucket}.")
        return endpoint

    def _connect(self) -> None:
        settings = {"region": self._region, "skip_signature": False, **self._options}
        if self.seeks or self._custom:  # obstore works out a directory bucket's address itself.
            settings["endpoint"] = settings["aws_endpoint_url_s3"] = self._address()
            settings["virtual_hosted_style_request"] = self._virtual
        settings |= {"client_options": self._client, "retry_config": NO_RETRIES}
        self.logins = [
            Login.of(who, S3Store, self.bucket, settings | way) for who, way in self._ways.items()
        ]

    def address(self) -> str:
        return self._address() if self._virtual else f"{self._address()}/{self.bucket}"

    def sign(self, request: Request, credentials: Mapping[str, Any] | None) -> Request:
        headers = dict(request.headers)
        if is_true(self._options.get("request_payer")):
            headers["x-amz-request-payer"] = "requester"
        request = request._replace(headers=headers)
        return request if credentials is None else sign_for_s3(request, credentials, self._region)

    def machine_provider(self) -> Renewing:
        botocore = require("botocore.session", "s3", "Reading this name with a machine's role")
        session = botocore.Session()

        def fetch(rejected: bool) -> dict[str, Any]:
            key, secret, token = session.get_credentials().get_frozen_credentials()[:3]
            return {"access_key_id": key, "secret_access_key": secret, "token": token}

        return Renewing(fetch)

    async def relocate(self) -> bool:
        async with self._moving:
            if self._moved is None:
                self._moved = await asyncio.to_thread(self._move)
            return self._moved

    def _move(self) -> bool:
        """obstore drops the header that names the region, so ask once more without it."""
        url = self.address()
        with Client(url, self._client).open("HEAD", url, {}, redirect=False) as reply:
            region = reply.headers.get("x-amz-bucket-region", "")
        if region == self._region or not re.fullmatch(r"[\w-]+", region):
            return False
        self._region = region
        self._connect()
        return True
