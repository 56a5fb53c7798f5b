"""The help of `run`, which has too many flags for one list."""

import click

from dfastllm.api.params import SamplingParams
from dfastllm.settings import DFastLLMConfig, QueueSettings

_COMMON = (
    "output",
    "model",
    "template",
    "system",
    "questions",
    "json_schema",
    "max_tokens",
    "mode",
    "limit",
    "update",
    "devices",
    "redis_url",
)


class SectionedCommand(click.Command):
    """Lists first the flags that most people need, and then the others by subject."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write each flag in the first section that names it."""
        records = {p.name: r for p in self.get_params(ctx) if (r := p.get_help_record(ctx))}
        sections = {
            "Common options": _COMMON,
            "Sampling": SamplingParams.model_fields,
            "The model, with --model": DFastLLMConfig.model_fields,
            "The queue": QueueSettings.model_fields,
            "Other options": list(records),
        }
        for title, names in sections.items():
            with formatter.section(title):
                formatter.write_dl([records.pop(name) for name in names if name in records])
