"""Optional dependencies, and what to say when one is missing."""

from importlib.util import find_spec

from dfastllm.errors import DFastLLMError

_MODULES = {
    "worker": ("torch", "transformers", "llguidance", "psutil"),
    "gateway": ("fastapi", "uvicorn", "python_multipart"),
    "excel": ("openpyxl",),
    "int8": ("torchao",),
    "lm-eval": ("lm_eval",),
    "parquet": ("pyarrow",),
    "remote": ("fsspec",),
}


def install_advice(extra: str) -> str:
    """Say how to install an extra. It names a path: on PyPI the name is someone else's."""
    return f'run `pip install ".[{extra}]"` in your clone of dfastllm'


def require_extra(extra: str) -> None:
    """Raise unless an extra is installed. Nothing is imported."""
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise DFastLLMError(f"{module} is not installed: {install_advice(extra)}")
