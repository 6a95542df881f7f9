"""Optional dependencies, imported when first needed."""

import importlib
from typing import Any

from forebay._errors import ForebayError

# What pip calls the libraries of each optional feature.
PACKAGES = {
    "torch": "torch",
    "s3": "boto3",
    "gcs": "google-auth requests",
    "azure": "azure-identity",
    "codecs": "imagecodecs",
    "hf": "huggingface_hub",
    "text": "tokenizers huggingface_hub",
    "chats": "transformers jinja2",
    "fsspec": "fsspec",
    "ray": "'ray[data,train,tune]'",
    "mount": "mfusepy",
}


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say that `purpose` needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ForebayError(
            f"{purpose} needs {module}, which is not installed. Run: pip install {PACKAGES[extra]}"
        ) from error
