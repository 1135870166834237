"""Times attention beside PyTorch. Only `command` and the case list import without PyTorch."""
