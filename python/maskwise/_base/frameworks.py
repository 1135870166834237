"""Says what to install when an optional framework is missing or too old."""

import importlib
import re

# Each one's name and oldest version, as pyproject.toml has it.
_OLDEST = {
    "torch": ("PyTorch", (2, 10)),
    "transformers": ("Transformers", (5,)),
    "jax": ("JAX", (0, 10)),
}


def require(user: str, extra: str, *modules: str) -> None:
    advice = f"Run: pip install --upgrade 'maskwise[{extra}]'"
    for module in modules:
        name, oldest = _OLDEST[module]
        try:
            version = importlib.import_module(module).__version__
        except ModuleNotFoundError as error:
            raise ImportError(f"{user} needs {name}. {advice}") from error
        if tuple(map(int, re.findall(r"\d+", version))) < oldest:
            wanted = ".".join(map(str, oldest))
            raise ImportError(
                f"{user} needs {name} {wanted} or later, and found {version}. {advice}"
            )
