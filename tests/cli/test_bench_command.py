"""The `python -m bench` command."""

from tests.support.commands import run_cli
from tests.support.paths import REPOSITORY_ROOT


def test_message_benchmark_reports_every_mailbox():
    process = run_cli("messages", "--samples", 50, "--calls", 2, cwd=REPOSITORY_ROOT, module="bench")
    table_rows = [line for line in process.stdout.splitlines() if line.startswith("| 2 ")]
    assert [row.count(" / ") for row in table_rows] == [3, 3, 3], process.stderr
