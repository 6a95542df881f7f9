"""Public test files with their right answers. They are not part of the project, and may be absent."""

import os
from pathlib import Path

CORPUS = Path(os.environ.get("TEST_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")
