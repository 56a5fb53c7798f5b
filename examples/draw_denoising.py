"""Stream one request, and draw each step as a line of a picture.

python examples/draw_denoising.py OUT.svg
"""

import asyncio
import sys

from rich.console import Console
from rich.text import Text

from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams

PROMPT = "The days of the week are Monday,"
PARAMS = SamplingParams(max_tokens=12, temperature=0)
# Rich's own frame loads a font from the web.
FRAME = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg"><style>
.{unique_id}-matrix {{ font: {char_height}px/{line_height}px monospace; white-space: pre }}
.{unique_id}-title {{ font: 18px sans-serif }}
{styles}</style><defs>{lines}</defs>{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g></svg>
"""


async def show_steps(engine: DFastLLMEngine, console: Console) -> None:
    """Print the prompt, the final text in green, and what is still open in cyan."""
    async for chunk in engine.generate_stream(PROMPT, PARAMS):
        label = f"pass {int(chunk.id) + 1:>2}  "
        console.print(
            Text.assemble((label, "dim"), PROMPT, (chunk.text, "green"), (chunk.preview, "cyan"))
        )


console = Console(record=True, width=102)
with DFastLLMEngine(DFastLLMConfig(model="answerdotai/ModernBERT-base")) as engine:
    asyncio.run(show_steps(engine, console))
console.save_svg(sys.argv[1], title="ModernBERT-base, denoising", code_format=FRAME)
