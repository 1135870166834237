"""Tests on published weights need the model hub."""

import pytest
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache


def skip_without(name):
    if isinstance(try_to_load_from_cache(name, "config.json"), str):
        return
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=10)
    except Exception as error:  # The hub lets its HTTP library's own errors through.
        pytest.skip(f"the model hub is out of reach ({type(error).__name__}).")
