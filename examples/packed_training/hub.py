"""Fetches the model, or finds out quickly that it can't be had."""

from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import logging

from .errors import DemoError

MODEL = "distilbert/distilgpt2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
PATIENCE_SECONDS = 10


class ModelUnavailableError(Exception):
    pass


def fetch_model() -> Path:
    """The folder that holds the model's files. Only the first run needs a network."""
    logging.set_verbosity_error()
    try:
        return _download(local_files_only=True)
    except FileNotFoundError:
        pass
    try:
        # A download retries for half a minute before it gives up. This request is made once.
        get_hf_file_metadata(hf_hub_url(MODEL, FILES[0]), timeout=PATIENCE_SECONDS)
    except Exception as error:  # The hub lets its HTTP library's own errors through.
        reason = type(error).__name__
        raise ModelUnavailableError(f"the model hub is out of reach ({reason}).") from error
    print(f"Fetching {MODEL} (350 MB, on the first run only)", flush=True)
    try:
        return _download(local_files_only=False)
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise DemoError(f"the download of {MODEL} failed: {reason}") from error


def _download(local_files_only: bool) -> Path:
    paths = [hf_hub_download(MODEL, name, local_files_only=local_files_only) for name in FILES]
    return Path(paths[0]).parent
