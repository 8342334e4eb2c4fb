"""Words an error of transformers or of the file system for someone who runs the image, and cannot change its code."""

import re

from quartet_server.storage.permissions import explain_read_error

# transformers writes "requires the timm library", and others "pip install sentencepiece".
_PACKAGE = re.compile(r"No module named '([\w-]+)|requires the ([\w-]+) library|pip install (?:-\S+ )*[\"'`]?([\w-]+)")

NEEDS_REMOTE_CODE = (
    "The checkpoint needs Python code of its own, and Quartet runs none. "
    "Use a copy in transformers' own format, whose name often ends in -hf, or a model of a supported family."
)


def explain(error: Exception) -> str:
    """Says why a model failed to load, given an error that is not a `LoadError`."""
    if isinstance(error, OSError) and error.errno:
        return explain_read_error(error)
    if "trust_remote_code" in str(error):
        return NEEDS_REMOTE_CODE
    package = missing_package(error)
    if package:
        return (
            f"The model needs the Python package {package}, which the server's image does not have. "
            "Use a model of a supported family, or try an image that is built from the server's and adds the package."
        )
    return f"{type(error).__name__}: {error}"


def missing_package(error: BaseException | None) -> str | None:
    """Returns the package whose absence caused an error, if that is its cause."""
    while error is not None:
        match = _PACKAGE.search(str(error)) if isinstance(error, ImportError) else None
        if match:
            return next(filter(None, match.groups())).lower()
        error = error.__cause__
    return None
