"""Settings. A value comes from its argument, then `DFASTLLM_*`, then a TOML file, then default."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from dfastllm.api.validation import check_name, from_pydantic, unknown_field
from dfastllm.errors import ValidationError

MODEL_ADVICE = (
    "a hub id or a folder, such as GSAI-ML/LLaDA-8B-Instruct or Dream-org/Dream-v0-Instruct-7B "
    "on a GPU, or answerdotai/ModernBERT-base on a CPU"
)


class _Variables(EnvSettingsSource):
    """For a Service named dfastllm-gateway, Kubernetes sets DFASTLLM_GATEWAY_PORT to a URL."""

    def __call__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().__call__().items()
            if not (name.endswith("_port") and value.startswith("tcp://"))
        }


class Settings(BaseSettings):
    """A group of settings. The commands make a flag of each field.

    A field's docstring is its help, and its row in docs/settings.md.
    """

    model_config = SettingsConfigDict(
        env_prefix="DFASTLLM_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            problem = from_pydantic(error, type(self).model_fields)
            if problem.field == "model":
                problem = ValidationError(f"--model is required: {MODEL_ADVICE}", field="model")
            raise problem from None

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        """Pydantic's hook."""
        return sources["init_settings"], _Variables(cls)

    @classmethod
    def load(cls, config_file: str | os.PathLike[str] | None = None, /, **values: Any) -> Self:
        """Build from arguments, the environment and a TOML file, in that order of precedence."""
        return cls(**gather(cls, config_file, values))


class DFastLLMConfig(Settings):
    """The model to load, and the size of a batch."""

    model: str = Field(min_length=1)
    """A Hugging Face id or a folder."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    tokenizer: str | None = None
    """A hub id or a folder, if not the model's own."""
    adapter: str | None = None
    """A LoRA in PEFT's format, as a hub id or a folder. It is merged at load."""
    already_merged: bool = False
    """The model's weights include the adapter that lies beside them, so leave that out."""
    family: str | None = None
    """The model family, where the checkpoint does not tell."""
    max_model_len: int | None = Field(None, ge=2)
    """Most tokens in a prompt and its answer together; by default, the model's own context."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N, or one for each rank. auto tries CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is bfloat16 where the hardware has it, and otherwise float32."""
    quantization: Literal["int8", "fp8"] | None = None
    """Store the layers' weights in 8 bits: fp8 on recent GPUs, int8 on x86 CPUs."""
    random_weights: bool = False
    """Make up the weights, so that a config is enough to measure speed. Answers mean nothing."""
    attention_backend: Literal["auto", "triton", "torch", "plain"] = "auto"
    """auto takes the fastest attention kernel that passes its check."""
    triton_kernels: bool = True
    """On CUDA, use our kernels for norms, RoPE, activations, experts and sampling."""
    cuda_graphs: bool = True
    """On CUDA, replay a pass of up to 2,048 tokens from a recorded graph."""
    compile: bool = False
    """Run the model through torch.compile. It adds minutes to the start."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """Split the model over this many devices of one host."""
    threads: int | None = Field(None, ge=1, le=4096)
    """CPU threads for torch."""
    max_batch_size: int = Field(32, ge=1, le=4096)
    """Most requests that run at once; 256 on a CUDA GPU, unless it is set."""
    max_tokens_per_batch: int | None = Field(None, ge=1)
    """Most tokens that the KV cache holds, prompts and answers together; by default, what fits."""
    max_tokens_per_pass: int | None = Field(None, ge=1)
    """Most tokens fed to one pass; by default 8,192 on a GPU, and 512 to 2,048 on a CPU."""
    prefix_reuse: bool = True
    """Compute and hold a start that prompts share once, on causal and block-causal models."""
    speculative_depth: int = Field(0, ge=0, le=64)
    """Later steps that a pass drafts and checks in its spare room; lossless in float32."""
    max_wait_time_ms: float = Field(0, ge=0, le=60_000)
    """How long an idle engine waits for a batch to fill."""
    starvation_seconds: float = Field(30, gt=0, le=1e9)
    """A priority that has had no turn for this long gets one, ahead of more urgent work."""

    @field_validator("model", "tokenizer", "adapter", mode="before")
    @classmethod
    def _accept_a_path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class QueueSettings(Settings):
    """Where the queue is, and its limits."""

    redis_url: str = Field("redis://localhost:6379", repr=False)
    """redis://, rediss://, unix://, redis+sentinel://HOSTS/SERVICE or redis+cluster://HOSTS."""
    redis_password: str | None = Field(None, repr=False)
    """The password, if no URL or file gives one. It has no flag, which other users could see."""
    redis_password_file: str | None = None
    """A file that holds the password, if the URL has none."""
    redis_ca_file: str | None = None
    """The certificate of a private CA, for rediss://."""
    queue: str = "default"
    """The queue's name. One queue serves one model."""
    max_pending: int = Field(100_000, ge=1)
    """Most requests that may wait at each priority. Rows of jobs do not count."""
    retention_seconds: float = Field(3600, ge=1, le=1e9)
    """How long a finished request's reply is kept. Whoever submits it decides."""
    job_retention_seconds: float = Field(7 * 86400, ge=1, le=1e9)
    """How long a finished job, or a dead letter, is kept."""
    allow_eviction: bool = False
    """Use a Redis that may evict keys, and so lose requests, or that hides whether it may."""
    wait_for_replicas: int | None = Field(None, ge=0, le=16)
    """A submit fails unless this many replicas hold it. Unset, it waits for one that answers."""
    reconnect_seconds: float = Field(30, ge=0)
    """How long a call keeps trying once Redis is lost; 5 in a gateway. Workers never give up."""

    @field_validator("queue")
    @classmethod
    def _check_queue(cls, value: str) -> str:
        return check_name("queue", value)


class WorkerSettings(Settings):
    """How a worker holds its requests."""

    worker_name: str | None = Field(None, pattern=r"^[\w.-]{1,64}$")
    """The start of the worker's id; by default, the host's name."""
    lease_seconds: float = Field(15, ge=0.1, le=1e6)
    """How soon a dead worker's requests go to another."""
    step_timeout: float = Field(600, gt=0)
    """Seconds after which a step, or the tokenizing of a request, counts as hung."""
    max_attempts: int = Field(3, ge=1, le=1000)
    """Tries before a request that kills or breaks its worker is given up."""
    drain_seconds: float = Field(10, ge=0)
    """On SIGTERM, how long running requests get before they are handed back."""
    exit_when_idle: float | None = Field(None, ge=0)
    """Exit after this many seconds with nothing to do, for batch schedulers."""
    priorities: str = Field("0-9", pattern=r"^[0-9](-[0-9])?$")
    """The priorities to serve, such as 0-5."""
    devices: str | None = Field(None, pattern=r"^(all|[\w:]+(,[\w:]+)*)$")
    """Supervise one process for each device: 0,1,2 or all (CUDA), or names such as cpu,cpu."""
    metrics_port: int = Field(0, ge=0, le=65535)
    """The port for /metrics, /healthz and /readyz; 0 is off."""
    metrics_host: str = "0.0.0.0"
    """The address that the metrics port listens on."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    log_format: Literal["text", "json"] = "text"
    """json writes one object a line."""

    @property
    def priority_range(self) -> range:
        """`priorities`, as numbers."""
        first, last = sorted((int(self.priorities[0]), int(self.priorities[-1])))
        return range(first, last + 1)


class GatewaySettings(Settings):
    """Where the gateway listens, whom it lets in, and its limits."""

    gateway_host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on."""
    gateway_port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes any that is free."""
    gateway_queues: Annotated[list[str], NoDecode] = []
    """A queue to serve, as QUEUE or MODEL=QUEUE; repeatable. The first holds files and batches."""
    api_key: Annotated[list[str], NoDecode] = Field([], repr=False)
    """A key that callers must give; repeatable. DFASTLLM_API_KEY hides it from other users."""
    allow_anonymous: bool = False
    """With no key, listen on an address that is not loopback, where anyone may call."""
    rate_limit: int | None = Field(None, ge=1, le=10**7)
    """Most calls a minute for each key, over all gateways."""
    most_urgent_priority: int = Field(0, ge=0, le=9)
    """The lowest priority number that a key may use."""
    key_priority: Annotated[list[str], NoDecode] = Field([], repr=False)
    """One key's own most urgent priority, as KEY=N; repeatable."""
    request_timeout: float = Field(300, gt=0, le=1e6)
    """Seconds until an unfinished completion is aborted, or a silent upload dropped."""
    chat_max_tokens: int | None = Field(None, ge=1, le=2**20)
    """Most tokens for a chat that sets no limit; by default 512 on full attention, or else all."""
    questions: str | None = Field(None, min_length=1)
    """A file that teach wrote. A caller who asks one of its questions by name gets its head."""
    header_timeout: float = Field(30, gt=0, le=1e6)
    """Seconds in which a request's headers must arrive."""
    max_header_bytes: int = Field(32 * 2**10, ge=2**10)
    """The largest size of a request's first line and headers together."""
    max_body_bytes: int = Field(4 * 2**20, ge=1)
    """The largest JSON body."""
    max_answer_bytes: int = Field(32 * 2**20, ge=1)
    """The largest answer that a call may ask for, going by its max_tokens, n and logprobs."""
    max_upload_bytes: int = Field(200 * 2**20, ge=1)
    """The largest file."""
    max_storage_bytes: int = Field(10 * 2**30, ge=0)
    """The most of Redis's memory that a key's files, batches and kept answers may take."""
    key_storage_bytes: Annotated[list[str], NoDecode] = Field([], repr=False)
    """One key's own storage quota, as KEY=N; repeatable."""
    drain_seconds: float = Field(10, ge=0)
    """On SIGTERM, how long open requests get before they are aborted."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""

    @field_validator(
        "gateway_queues", "api_key", "key_priority", "key_storage_bytes", mode="before"
    )
    @classmethod
    def _split_at_commas(cls, value: Any, info: pydantic.ValidationInfo) -> list[str]:
        # Only a lone text is split: a part of a listed key must never be a key.
        given = value.split(",") if isinstance(value, str) else value
        if isinstance(given, list | tuple) and all(isinstance(e, str) and e.strip() for e in given):
            return [each.strip() for each in given]
        # Not pydantic's error, which would quote a key.
        name = str(info.field_name)
        raise ValidationError(f"each {name} must be text, and not empty", field=name)

    @field_validator("key_priority", "key_storage_bytes")
    @classmethod
    def _check_own_limits(cls, entries: list[str], info: pydantic.ValidationInfo) -> list[str]:
        name = str(info.field_name)
        is_priority = name == "key_priority"
        digits, values = ("[0-9]", "from 0 to 9") if is_priority else ("[0-9]{1,18}", "in bytes")
        keys = [entry.rpartition("=")[0] for entry in entries]
        for place, (entry, key) in enumerate(zip(entries, keys, strict=True), start=1):
            if not re.fullmatch(f".+={digits}", entry):
                fault = f"must be KEY=N, with N {values}"
            elif key not in info.data.get("api_key", ()):
                fault = "names a key that is no api_key"
            elif key in keys[: place - 1]:
                fault = "names the same key as an earlier one"
            else:
                continue
            raise ValidationError(f"entry {place} of {name} {fault}", field=name)
        return entries


def gather(
    group: type[Settings], config_file: str | os.PathLike[str] | None, values: dict[str, Any]
) -> dict[str, Any]:
    """Return a group's values that any source gives, unchecked. None means not given."""
    from_file = _read_toml(Path(config_file)) if config_file else {}
    return {
        **{name: value for name, value in from_file.items() if name in group.model_fields},
        **_Variables(group)(),
        **{name: value for name, value in values.items() if value is not None},
    }


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValidationError(f"cannot read {path}: {reason}", field="config") from None
    values = {name.replace("-", "_"): value for name, value in values.items()}
    # One file may serve every command, so only a name that no group has is a mistake.
    known = {name for group in Settings.__subclasses__() for name in group.model_fields}
    for name in values.keys() - known:
        raise ValidationError(f"{path}: {unknown_field(name, known).message}", field=name)
    return values
