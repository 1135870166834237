"""Runs a script in a fresh interpreter, for tests of imports, forks and memory."""

import subprocess
import sys
import textwrap


def run_script(*parts):
    """Joins the parts, each with its own indentation, and returns what they print."""
    script = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
