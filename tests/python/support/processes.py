"""Runs a script in a fresh interpreter, for tests of imports, forks and memory."""

import subprocess
import sys
import textwrap

SETUP = """
    import re
    from pathlib import Path
    import numpy as np
    import maskwise as mw

    def mebibytes(field):
        status = Path("/proc/self/status").read_text()
        return int(re.search(field + r":\\s*(\\d+)", status)[1]) / 1024
"""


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
