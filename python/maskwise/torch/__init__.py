"""Drop-in replacements for PyTorch's attention."""
