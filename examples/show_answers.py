"""Print each prompt of an output file with its answer in brackets."""

import json
import sys
from pathlib import Path

with Path(sys.argv[1]).open(encoding="utf-8") as lines:
    for row in map(json.loads, lines):
        prompt, suffix = row["input"]["prompt"], row["input"].get("suffix", "")
        print(f"{row['id']:>8}  {prompt}[{row['text']}]{suffix}".replace("\n", "\\n"))
