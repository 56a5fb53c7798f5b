"""The command's root: it finds the subcommands, and turns every error into one line."""

import os
import sys
from enum import IntEnum
from importlib.metadata import entry_points

import click

from dfastllm.errors import DFastLLMError


class Exit(IntEnum):
    """Exit statuses."""

    OK = 0
    FAILED = 1
    BAD_USAGE = 2
    UNFINISHED = 3
    INTERRUPTED = 130


class CommandError(Exception):
    """Ends the command with a status other than `BAD_USAGE`."""

    def __init__(self, message: str, status: Exit) -> None:
        super().__init__(message)
        self.status = status


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(entry_points(group="dfastllm.commands").names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for entry in entry_points(group="dfastllm.commands", name=cmd_name):
            command: click.Command = entry.load()
            return command
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dfastllm")
def cli() -> None:
    """Batch inference for diffusion language models, driven by a Redis queue."""


def main() -> None:
    """Run the command line."""
    try:
        sys.exit(cli.main(prog_name="dfastllm", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        message, status = error.format_message(), Exit.BAD_USAGE
    except click.ClickException as error:
        message, status = f"error: {error.format_message()}", Exit.BAD_USAGE
    except CommandError as error:
        message, status = f"error: {error}", error.status
    except DFastLLMError as error:
        message, status = f"error: {error.message}", Exit.BAD_USAGE
    except (click.Abort, KeyboardInterrupt):
        message, status = "interrupted", Exit.INTERRUPTED
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        message, status = f"error: {place}{error.strerror or error}", Exit.BAD_USAGE
    click.echo(message, err=True)
    sys.exit(status)
