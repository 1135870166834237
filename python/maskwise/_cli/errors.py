"""Failures that the user can mend, which are shown as one line."""

import importlib.util


class CommandError(Exception):
    pass


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(module: str, extra: str, purpose: str) -> None:
    if not is_installed(module):
        raise CommandError(f"{purpose} needs {module}. Run: pip install 'maskwise[{extra}]'")
