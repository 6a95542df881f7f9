"""What a failed request means, and whether to repeat it.

obstore reports most failures as one exception type whose text holds the signed URL and the reply.
That text is only ever matched here, never passed on.
"""

from __future__ import annotations

import re
from enum import Enum, auto


class FaultKind(Enum):
    """Why a request failed, which decides whether it is repeated and for how long."""

    MISSING = auto()
    NO_BUCKET = auto()
    CHANGED = auto()
    DENIED = auto()
    EXPIRED = auto()
    UNREADABLE = auto()  # A share's server may not read the files itself.
    SIGN_IN = auto()  # Credentials could not be had, so the store was never asked.
    REGION = auto()
    BUSY = auto()
    NETWORK = auto()
    ODD_KEY = auto()  # obstore refuses a name that the store allows.
    UNSIZED = auto()  # obstore refuses a reply that has no length, or is not the range asked for.
    OTHER = auto()


REFUSALS = (FaultKind.DENIED, FaultKind.EXPIRED, FaultKind.SIGN_IN)
PASSING = (FaultKind.NETWORK, FaultKind.BUSY)  # Any way of asking would have met these.
# The faults that show that the files are not there, or that this user may not read them.
OUT_OF_REACH = (
    FaultKind.MISSING,
    FaultKind.NO_BUCKET,
    FaultKind.DENIED,
    FaultKind.EXPIRED,
    FaultKind.UNREADABLE,
)

CHECK_THE_HOST = "Check the network, and the host in the URL."

SIGNING_IN = (
    r"Error performing token request|External \w+ credential provider"
    r"|://[^/]+/latest/(api/token|meta-data/iam)"
)

# For how many seconds a request is repeated: before the store has ever answered, and after.
# At first a fault is most likely a mistake in the URL or the keys, and someone is waiting to hear.
# Later it is most likely passing, and giving up would end a training run.
PATIENCE = {
    FaultKind.NETWORK: (1.5, 180.0),
    FaultKind.BUSY: (90.0, 180.0),  # Something does answer there, and a job may start in an outage.
    FaultKind.SIGN_IN: (0.0, 180.0),
    FaultKind.EXPIRED: (2.0, 180.0),
    # Stores deny falsely under load, but one file may be truly private.
    FaultKind.DENIED: (0.0, 8.0),
}


class Fault(Exception):
    """A failed request. `cause` and `fix` are safe to show; `Remote` adds the URL."""

    status = 0  # Of the HTTP reply, where the caller has to tell refusals apart.

    def __init__(self, cause: str, fix: str = "", kind: FaultKind = FaultKind.OTHER) -> None:
        super().__init__(cause)
        self.kind = kind
        self.cause = cause
        self.fix = fix

    def __reduce__(self) -> tuple[type[Fault], tuple[str, str, FaultKind]]:
        return Fault, (self.cause, self.fix, self.kind)


def changed() -> Fault:
    return Fault(
        "the file has changed since it was listed",
        "Make the dataset again to read the new version.",
        FaultKind.CHANGED,
    )


def from_reply(status: int, body: str = "") -> Fault:
    """The fault that an HTTP error reply stands for."""
    found = re.search(r"<Code>([\w.]+)</Code>", body)
    code = found[1] if found else ""
    reply = f"HTTP {status} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName", "InvalidResourceName"):
        return Fault("the bucket does not exist", "Check its name in the URL.", FaultKind.NO_BUCKET)
    if status in (404, 410):
        return Fault(f"it was not found ({reply})", "Check the URL.", FaultKind.MISSING)
    if status in (412, 416):
        return changed()
    if code in ("InvalidObjectState", "BlobArchived"):
        return Fault(f"the file is archived ({reply})", "Restore it first.")
    if code == "RequestTimeTooSkewed":
        return Fault(f"this machine's clock is wrong ({reply})", "Set the clock.")
    if status in (301, 307) or re.search("HeaderMalformed|IllegalLocation|InvalidRegion", code):
        return Fault(
            f"the bucket is in another region ({reply})",
            'Name it in storage_options={"region": ...}.',
            FaultKind.REGION,
        )
    if status in (408, 429) or code == "RequestTimeout" or (status >= 500 and status != 501):
        return Fault(f"the store is busy or failing ({reply})", "Try again later.", FaultKind.BUSY)
    if status in (400, 401, 403) and re.search("(?i)expired|TokenRefreshRequired", body):
        return Fault(f"the credentials have expired ({reply})", kind=FaultKind.EXPIRED)
    if status in (400, 401, 403) or code == "PublicAccessNotPermitted":
        wrong_keys = re.search("Signature|AccessKey|Token|Authentication(Failed|Info)", code)
        cause = "the credentials were rejected" if wrong_keys else "access was denied"
        return Fault(f"{cause} ({reply})", kind=FaultKind.DENIED)
    return Fault(f"the store answered {reply}", "Check the URL and the endpoint.")


def from_connection(text: str) -> Fault:
    """The fault that a client library's account of a failed connection stands for."""
    if re.search("(?i)InvalidCertificate|certificate.verify", text):
        return Fault(
            "the server's TLS certificate is not trusted",
            'Pass its authority\'s PEM file as storage_options={"verify": path}.',
        )
    causes = {
        "refused": "the connection was refused",
        "dns error|NameResolution": "the host name was not found",
        "timed ?out": "the request timed out",
        "Incomplete|Interrupted": "the reply was cut short",
        "tls handshake|InvalidMessage|SSLError": "the TLS handshake failed",
    }
    cause = next((say for sign, say in causes.items() if re.search(sign, text, re.I)), None)
    return Fault(cause or "the connection failed", kind=FaultKind.NETWORK)


def diagnose(error: Exception) -> Fault:
    """The fault behind any exception from a request."""
    if isinstance(error, Fault):
        return error
    text, _, debug = str(error).partition("\n\nDebug source:")
    status = re.search(r"status code: (\d{3})", text)
    if found := re.search(r"credential provider: Fault: (.*)", text):
        return Fault(found[1], kind=FaultKind.SIGN_IN)
    if re.search(SIGNING_IN, text) or "source: AzureCli" in debug:
        return Fault(
            "signing in failed" + (f" (HTTP {status[1]})" if status else ""), kind=FaultKind.SIGN_IN
        )
    if status:
        return from_reply(int(status[1]), text[status.end() :])
    if "redirect without LOCATION" in text:
        return from_reply(301)
    if re.search("[-:] HTTP error", text):
        return from_connection(re.sub(r"https?://\S+", "", debug))
    if re.search(r'(?s)Path ".*?"( contained|:)|invalid list response', text):
        return Fault("a name in the reply cannot be read", "Check the endpoint.", FaultKind.ODD_KEY)
    if re.search("Requested .* got |Wanted range", text):
        return changed()
    unsized = re.search("(?i)Content-Length header missing|non-partial response", text)
    return Fault(
        f"the reply was not that of an object store ({type(error).__name__})",
        "Check the endpoint and storage_options.",
        FaultKind.UNSIZED if unsized else FaultKind.OTHER,
    )
