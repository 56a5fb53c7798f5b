"""The real command, forked with its libraries imported. The fork imports this, so it is small."""

import os
import sys
import tempfile
from importlib import import_module


def run_gateway(arguments, log, environment, constants):
    from dfastllm.cli.root import main

    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # the parent's choice was made without TMPDIR
    for path, value in constants.items():
        module_name, _, name = path.rpartition(".")
        module = import_module(f"dfastllm_producer.{module_name}")
        assert hasattr(module, name), path
        setattr(module, name, value)
    sys.argv = ["dfastllm", *arguments]
    main()
