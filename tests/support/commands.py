"""Running the `cueline` command in a subprocess."""

import subprocess
import sys

USAGE_ERROR_EXIT_CODE = 2


def run_cli(*arguments, cwd=None, module="cueline"):
    """Run `python -m module arguments`, and return the completed process with its output as text."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


def assert_one_line_error(process, expected_text):
    """Assert that `process` failed with a one-line error on stderr that contains `expected_text`."""
    assert process.returncode == USAGE_ERROR_EXIT_CODE, process.stderr
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1, process.stderr
    assert expected_text in process.stderr
