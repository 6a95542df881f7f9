"""Public test files with their right answers. They are outside the project, and may be absent."""

import os
from pathlib import Path

CORPUS = Path(os.environ.get("TEST_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")
