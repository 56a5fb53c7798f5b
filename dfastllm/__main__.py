"""`python -m dfastllm`."""

from dfastllm.cli.root import main

main()
