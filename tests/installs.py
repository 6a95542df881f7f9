"""Install Forebay outside the checkout in each way that users do, and run the README's example.

    python tests/installs.py python3.11 python3.14

It takes the wheel and the sdist from `make wheel`, and the last commit. It needs the package index.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
PHOTOS = """
import os
from PIL import Image
for number in range(6):
    os.makedirs(folder := f"pets/train/{number % 2}", exist_ok=True)
    Image.effect_noise((320, 240), 40).convert("RGB").save(f"{folder}/{number}.jpg")
"""


def check(interpreter, folder):
    def run(*arguments, **variables):
        command = [folder / "venv/bin/python", "-I", *map(str, arguments)]
        return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)

    (wheel,) = PROJECT.glob("dist/*.whl")
    (sdist,) = PROJECT.glob("dist/*.tar.gz")
    (example,) = re.findall(r"```python\n(.*?)```", (PROJECT / "README.md").read_text(), re.S)
    example += "print(loader.stats())"
    subprocess.run([interpreter, "-m", "venv", folder / "venv"], check=True)
    run("-m", "pip", "install", "--quiet", f"{wheel}[torch]")
    run("-c", PHOTOS)
    again = ["-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    for source in (wheel, sdist, f"git+{PROJECT.as_uri()}"):
        for compiler in ("cc", "no-such-compiler"):
            run(*again, source, CC=compiler)
            printed = run("-c", example, FOREBAY_CACHE_DIR=str(folder / "cache"))
            has_kernel = "kernel was not built" not in printed
            print(run("--version").strip(), source, compiler, f"kernel: {has_kernel}", flush=True)
            assert printed.count("torch.Size([6, 3, 224, 224])") == 3, printed
            assert has_kernel == (source == wheel or compiler == "cc"), printed


if __name__ == "__main__":
    for interpreter in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            check(interpreter, Path(scratch))
