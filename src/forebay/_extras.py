"""Optional dependencies, imported when first needed."""

import importlib
from typing import Any

from forebay._errors import ForebayError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say that `purpose` needs it and which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ForebayError(
            f"{purpose} needs {module}, which is not installed. Run: pip install 'forebay[{extra}]'"
        ) from error
