"""Is imported by the process that others fork from, and finds the commands once for them all."""

from functools import cache

from dfastllm.cli import root

root.entry_points = cache(root.entry_points)
for name in root.cli.list_commands(None):
    root.cli.get_command(None, name)
