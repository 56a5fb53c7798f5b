"""Runs under release 0.1, and forks its processes, so that torch is imported only once.

Each line of its input calls `start` or `poll`, and it answers with a line.
"""

import importlib
import json
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from itertools import count
from pathlib import Path

PRELOADED = (
    "dfastllm_worker.worker",
    "dfastllm_worker.process",
    "dfastllm_producer.commands.run",
    "dfastllm_producer.gateway.server",
    "transformers.models.llama.modeling_llama",
)
statuses = {}


def start(outputs, cwd, task):
    if process_id := os.fork():
        statuses[process_id] = None
        return process_id
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, path in enumerate(outputs, start=1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
        os.chdir(cwd)
        (call_program if "program" in task else run_command)(**task)
        status = 0
    except SystemExit as ending:
        status = int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def poll(process_id):
    if statuses[process_id] is None and (ended := os.waitpid(process_id, os.WNOHANG))[0]:
        statuses[process_id] = os.waitstatus_to_exitcode(ended[1])
    return statuses[process_id]


def call_program(program, arguments):
    programs = runpy.run_path(str(Path(__file__).with_name("programs.py")))
    print(json.dumps(programs[program](*arguments)))


def run_command(arguments, step_seconds=0, stalls_after=None):
    from dfastllm.engine.passes.runner import Runner

    from dfastllm.cli.root import main

    real_run, passes = Runner.run, count()

    def run(self, turns):
        if list(turns[0].choice.task.layout.prompt_ids) != [0]:  # not its check of the device
            if next(passes) == stalls_after:
                threading.Event().wait()
            time.sleep(step_seconds)
        return real_run(self, turns)

    Runner.run = run
    sys.argv = ["dfastllm", *arguments]
    main()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in PRELOADED:
        importlib.import_module(name)
    try:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps({"start": start, "poll": poll}[name](*arguments)), flush=True)
    finally:
        for process_id in statuses:
            if poll(process_id) is None:
                os.kill(process_id, signal.SIGKILL)
