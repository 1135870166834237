"""Stops the import with advice when PyTorch or Transformers 5 is missing."""

_ADVICE = "Run: pip install --upgrade 'maskwise[transformers]'"

try:
    import torch  # noqa: F401
    import transformers
except ModuleNotFoundError as error:
    raise ImportError(f"maskwise.transformers needs {error.name}. {_ADVICE}") from error

if int(transformers.__version__.partition(".")[0]) < 5:
    raise ImportError(
        f"maskwise.transformers needs Transformers 5, but {transformers.__version__} is "
        f"installed. {_ADVICE}"
    )
