"""The real command, in a process that is forked with its imports done, which saves a second."""

import multiprocessing
import os
import posix
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "dfastllm_worker.worker",
        "dfastllm_worker.process",
        "transformers.models.llama.modeling_llama",
        "dfastllm.cli.root",
        "fastapi",
        "uvicorn",
        *(
            f"dfastllm_producer.commands.{n}"
            for n in ("compare", "generate", "jobs", "run", "status")
        ),
    ]
)
FORKABLE_OPTIONS = {"cwd", "env", "timeout"}


def run_forked(arguments, *, cwd=None, env=None, timeout=200):
    """Like `subprocess.run`, with both outputs captured as text."""
    with tempfile.TemporaryDirectory(prefix="dfastllm-test-") as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        setting = cwd or Path.cwd(), dict(os.environ if env is None else env)
        process = CONTEXT.Process(target=_main, args=(arguments, outputs, *setting))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
            process.join()
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _main(arguments, outputs, cwd, environment):
    from dfastllm.cli.root import main

    # No floor counts the commands, and tracing would slow them and what they start.
    sys.settrace(None)
    threading.settrace(None)
    os.environ.clear()
    os.environ.update({n: v for n, v in environment.items() if not n.startswith("COVERAGE_")})
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv, status = ["dfastllm", *arguments], 1
    try:
        main()
    except SystemExit as ending:
        status = int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    posix._exit(status)
