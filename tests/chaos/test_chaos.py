import re
import subprocess
import sys

from tests.chaos.run import chaos


def test_every_batch_of_every_format_is_right_whatever_goes_wrong(tmp_path):
    found = chaos(tmp_path, rounds=1)
    assert found.pop("batches") > 500
    assert len(found) >= 6 and found["kill_job"]


def test_files_damaged_at_random_give_samples_or_an_error_that_names_them():
    command = [sys.executable, "-m", "tests.chaos.fuzz", "--cases", "15"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases, refused, _ = map(int, re.findall(r"\d+", done.stdout))
    assert 0.2 * cases < refused < 0.9 * cases
