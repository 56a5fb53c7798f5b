"""Write the tables of docs/settings.md from the settings' own docstrings.

python -m tests.release.settings_page
"""

import re
from typing import Literal, get_args, get_origin

from dfastllm.settings import DFastLLMConfig, GatewaySettings, QueueSettings, WorkerSettings
from tests.support.tools import ROOT

PAGE = ROOT / "docs/settings.md"
GROUPS = {
    "The engine": DFastLLMConfig,
    "The queue": QueueSettings,
    "The worker": WorkerSettings,
    "The gateway": GatewaySettings,
}


def row(name, field):
    has_default = not field.is_required() and field.default not in (None, [])
    default = f" `{str(field.default).lower()}` " if has_default else " "
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f"`{c}`" for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    listed = f"{', '.join(choices[:-1])} or {choices[-1]}. " if choices else ""
    return f"| `{name}` |{default}| {listed}{field.description} |\n"


def current_page():
    """Return the page with its own prose, and each group's table as the code has it now."""
    text = PAGE.read_text()
    for title, group in GROUPS.items():
        table = re.search(rf"^## {title}\n(?s:.*?)^\|---.*\n((?:\|.*\n)*)", text, re.M)
        rows = "".join(row(name, field) for name, field in group.model_fields.items())
        text = text[: table.start(1)] + rows + text[table.end(1) :]
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page())
