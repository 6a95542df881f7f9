"""Sign the few requests to a bucket that obstore cannot make."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit


class BucketRequest(NamedTuple):
    """A request with no body. With no `key` it is about the bucket itself."""

    method: str
    address: str  # The bucket's URL.
    key: str
    query: Mapping[str, str]
    headers: dict[str, str]  # Signing adds to them.

    @property
    def query_text(self) -> str:
        return urlencode(sorted(self.query.items()), quote_via=quote)

    @property
    def url(self) -> str:
        """The URL. A `.` or `..` part is escaped, or the HTTP client would resolve it."""
        parts = [quote(part) for part in self.key.split("/")]
        path = "/".join("%2E" * len(part) if part in (".", "..") else part for part in parts)
        url = f"{self.address}/{path}" if self.key else self.address
        return f"{url}?{self.query_text}" if self.query else url


def sign_for_s3(
    request: BucketRequest, credentials: Mapping[str, Any], region: str
) -> BucketRequest:
    """Sign with AWS's Signature Version 4."""
    address = urlsplit(request.address)
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    no_body = hashlib.sha256().hexdigest()
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers |= {"host": address.netloc, "x-amz-date": now, "x-amz-content-sha256": no_body}
    if credentials.get("token"):
        headers["x-amz-security-token"] = credentials["token"]
    names = ";".join(sorted(headers))
    path = f"{address.path}/{quote(request.key)}" if request.key else address.path or "/"
    lines = [f"{name}:{headers[name]}" for name in sorted(headers)]
    canonical = "\n".join([request.method, path, request.query_text, *lines, "", names, no_body])
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    signature = f"AWS4{credentials['secret_access_key']}".encode()
    for part in (*scope.split("/"), text):
        signature = hmac.digest(signature, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials['access_key_id']}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hex()}"
    )
    return request._replace(headers=headers)
