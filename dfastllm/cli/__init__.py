"""The `dfastllm` command. Its subcommands are mounted through entry points."""
