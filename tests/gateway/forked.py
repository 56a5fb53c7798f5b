"""The real command, forked with its libraries imported. The fork imports this, so it is small."""

import os
import sys
import tempfile
from importlib import import_module

from tests.support.commands import CONTEXT


class ForkedGateway(CONTEXT.Process):
    """It starts at once, and has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, log, environment, constants):
        super().__init__(target=_main, args=(arguments, log, environment, constants), daemon=True)
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=60):
        self.join(timeout)
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def _main(arguments, log, environment, constants):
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
