"""`--attention-backend`: which kernel computes a model's attention."""

import logging
import pkgutil
from collections.abc import Sequence

from dfastllm.engine.kernels.metadata import AttentionBackend
from dfastllm.engine.kernels.trial import Trial
from dfastllm.engine.models.model import Model, kv_shapes
from dfastllm.errors import ModelLoadError, describe

logger = logging.getLogger(__name__)

# By name, since Triton may not be installed, and a child process is told which to try.
TRITON = "dfastllm.engine.kernels.triton_attention:TritonAttention"
VARLEN = "dfastllm.engine.kernels.varlen:VarlenAttention"
BATCHED = "dfastllm.engine.kernels.batched:BatchedAttention"
PLAIN = "dfastllm.engine.kernels.plain:PlainAttention"


def choose_attention(model: Model, wanted: str, *, is_cuda: bool) -> type[AttentionBackend]:
    """Return a backend that gives the right numbers on this model's device.

    Raises:
        ModelLoadError: If one that was asked for by name cannot run, or not even the plain one.
    """
    trial = trial_of(model)
    tried_first = fastest_first(trial, [VARLEN, TRITON]) if is_cuda and wanted == "auto" else []
    *preferred, last = {
        "auto": [*tried_first, BATCHED, PLAIN],
        "torch": [VARLEN, BATCHED] if is_cuda else [BATCHED],
        "triton": [TRITON],
        "plain": [PLAIN],
    }[wanted]
    for name in preferred:
        try:
            return _checked(trial, name)
        except Exception as error:  # a kernel or a compiler can raise anything
            _warn(name, describe(error))
    try:
        return _checked(trial, last)
    except Exception as error:
        cure = "try another --device or --dtype" if last == PLAIN else "use auto"
        raise ModelLoadError(
            f"--attention-backend {wanted} cannot run here ({describe(error)}): {cure}"
        ) from error


def _checked(trial: Trial, name: str) -> type[AttentionBackend]:
    """Even after a child's trial, this compiles the kernel before the first request."""
    backend: type[AttentionBackend] = pkgutil.resolve_name(name)
    trial.check(backend)
    logger.log(
        logging.DEBUG if trial.device == "cpu" else logging.INFO, "Using %s", backend.__name__
    )
    return backend


def trial_of(model: Model) -> Trial:
    """Return a trial at a model's shapes."""
    config = model.module.config
    shapes = sorted(set(kv_shapes(config)))
    heads, block_length = config.num_attention_heads, model.block_length or 32
    return Trial(str(model.device), model.dtype_name, heads, shapes, block_length)


def fastest_first(trial: Trial, names: Sequence[str]) -> list[str]:
    """Try kernels in a child process, and return those that are right."""
    seconds = {}
    for name, result in trial.run_in_child(names).items():
        if isinstance(result, str):
            _warn(name, result)
        else:
            seconds[name] = result
    return sorted(seconds, key=seconds.__getitem__)


def _warn(name: str, reason: str) -> None:
    logger.warning("%s cannot be used (%s), so another backend runs", name.split(":")[1], reason)
