import subprocess
import sys
from pathlib import Path


def test_a_users_code_passes_strict_type_checking_and_its_mistakes_are_caught():
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "tests/type_checks/api.py"]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert checked.returncode == 0, checked.stdout + checked.stderr
