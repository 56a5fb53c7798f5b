"""Request bodies for the OpenAPI page. FastAPI cannot see them, since routes read their own."""

from typing import Any

from pydantic import BaseModel

from dfastllm.api.params import SamplingParams
from dfastllm_producer.gateway.systemone import SystemOneBody
from dfastllm_producer.openai.chat_schemas import ChatBody, TextBody
from dfastllm_producer.openai.decisions import DecisionBody
from dfastllm_producer.openai.responses import ResponsesBody
from dfastllm_producer.openai.schemas import CompletionOptions, NewBatch, NewFile, ScoreRequest


def _documented(
    *models: type[BaseModel],
    required: str | None = None,
    media_type: str = "application/json",
    **fields: dict[str, Any],
) -> dict[str, Any]:
    """Describe, for the OpenAPI page, a body that has the models' fields and some more."""
    schemas = [_inline(schema, schema) for schema in (m.model_json_schema() for m in models)]
    body = {
        "type": "object",
        "properties": {n: v for each in schemas for n, v in each["properties"].items()} | fields,
        "required": [name for each in schemas for name in each.get("required", ())]
        + ([required] if required else []),
    }
    header = {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}
    return {
        "parameters": [header | {"description": "A retry with the same key gets the same answer."}],
        "requestBody": {"required": True, "content": {media_type: {"schema": body}}},
    }


def _inline(node: Any, root: dict[str, Any]) -> Any:
    """Replace references, which would point outside the page."""
    if isinstance(node, list):
        return [_inline(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline(root["$defs"][node["$ref"].rpartition("/")[2]], root)
    return {name: _inline(value, root) for name, value in node.items() if name != "discriminator"}


def _generating(body: type[BaseModel], max_tokens: dict[str, Any]) -> dict[str, Any]:
    """A body's own fields override sampling parameters, and the gateway's options both."""
    return _documented(SamplingParams, body, CompletionOptions, max_tokens=max_tokens)


def _or_text(documented: dict[str, Any], name: str) -> dict[str, Any]:
    """Show that a field takes text too. Before 2.12, pydantic cannot say so of a union."""
    fields = documented["requestBody"]["content"]["application/json"]["schema"]["properties"]
    fields[name] = {"anyOf": [{"type": "string"}, fields[name]]}
    return documented


_CHAT_LENGTH = {
    "type": "integer",
    "description": "By default, as much as the model and the limits allow.",
}
TEXT_BODY = _generating(TextBody, max_tokens={"type": "integer", "minimum": 0, "default": 16})
CHAT_BODY = _generating(ChatBody, max_tokens=_CHAT_LENGTH)
RESPONSES_BODY = _or_text(_generating(ResponsesBody, max_tokens=_CHAT_LENGTH), "input")
_OPTIONS = CompletionOptions.model_json_schema()["properties"]
_ROUTING = {name: _OPTIONS[name] for name in ("model", "priority")}
DECISION_BODY = _or_text(_documented(DecisionBody, required="model", **_ROUTING), "input")
SYSTEMONE_BODY = _documented(SystemOneBody, required="model", **_ROUTING)
SYSTEMONE_ERRORS: dict[int | str, dict[str, Any]] = {
    422: {"description": 'An invalid body: `{"detail": [{"loc", "msg", "type"}]}`'},
    "default": {"description": 'Any other error: `{"detail": {"error_type", "message"}}`'},
}
FILE_BODY = _documented(
    NewFile,
    required="file",
    media_type="multipart/form-data",
    file={"type": "string", "format": "binary"},
)
SCORE_BODY = _documented(ScoreRequest)
BATCH_BODY = _documented(NewBatch)
