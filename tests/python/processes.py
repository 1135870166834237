"""Runs a script in a fresh interpreter, for tests of imports, forks and memory."""

import subprocess
import sys
import textwrap


def run_script(*parts):
    """Returns what the script prints."""
    return run_process(*parts).stdout.strip()


def run_process(*parts):
    """Joins the parts, each with its own indentation, and runs them to a successful end."""
    script = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    return done
