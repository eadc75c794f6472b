"""`python -m windward.runner parent|child DESCRIPTOR [LIBRARY...]`, as the supervisor starts it."""

import os
import socket
import sys
import warnings

from windward.runner import main, preload
from windward.runner.fork_server import ForkServer
from windward.sdk import runtime

if __name__ == "__main__":
    role, descriptor, *libraries = sys.argv[1:]
    del sys.argv[1:]  # A DAG file may parse its arguments.
    preload.configure_logging()
    if role == "child":
        main.run_job_and_exit(int(descriptor))
    # From 3.12 on Python warns of any thread at a fork, but only threads that are safe to fork get this far.
    warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning, r"windward\.runner\.")
    shares_nothing = runtime.settings().core.execute_tasks_new_python_interpreter
    ForkServer(socket.socket(fileno=int(descriptor))).serve([] if shares_nothing else libraries)
    os._exit(0)  # Skip the exit handlers of preloaded libraries, which only tasks should run.
