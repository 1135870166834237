"""The commands of ``python -m maskwise``."""
