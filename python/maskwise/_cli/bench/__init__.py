"""Times attention beside PyTorch. Only `command` and what it imports load without PyTorch."""
