"""Which modules may be preloaded. Each library is imported in a fork of one process that has imported the SDK."""

import json
import subprocess
import sys

import pytest

from support.instance import clean_environment

MODEL = "from datetime import *\nfrom pydantic import BaseModel, Field\nclass Model(BaseModel):\n"
#: What a module does as it is imported, and why each task must then import it for itself.
VOLATILE = {
    "import time; AT = time.time()": "reads the clock",
    "from time import monotonic as clock; AT = clock()": "reads the clock",
    "import datetime; DAY = datetime.date.today().isoformat()": "reads the clock",
    "import pendulum; AT = pendulum.now()": "reads the clock",
    "import numpy; DAY = str(numpy.datetime64('today'))": "reads the clock",
    "import numpy\ndef stamp(): return numpy.datetime64('now')\nAT = stamp()": "reads the clock",
    f"{MODEL}    at: datetime = Field(default_factory=datetime.now)\nIT = Model()": "reads the clock",
    f"{MODEL}    on: date = Field(default_factory=date.today)\nIT = {{'all': [Model()]}}": "reads the clock",
    "import functools, time\nclass Session: started = functools.partial(time.time)()": "reads the clock",
    "import collections, time; AT = collections.defaultdict(time.time_ns); AT['start']": "reads the clock",
    "import functools, datetime as d; AT = functools.partial(d.datetime.now, d.UTC)()": "reads the clock",
    "import time; AT = time.thread_time()": "reads the clock",
    "import ctypes; PID = ctypes.CDLL(None).getpid()": "reads its process id",
    "import uuid; ID = uuid.uuid4()": "draws a random value",
    "import secrets; KEY = secrets.token_hex()": "draws a random value",
    "import functools, os; KEY = functools.partial(os.urandom, 8)()": "draws a random value",
    "import ctypes; FILL = ctypes.CDLL(None).getentropy": "draws a random value",
    "import random; PICK = random.Random().choice('abc')": "draws a random value",
    "import numpy; RNG = numpy.random.default_rng()": "draws a random value",
    "import random; JITTER = random.random()": "seeds or draws from a global random generator",
    "import numpy; numpy.random.seed(1)": "seeds or draws from a global random generator",
    "import os; PID = os.getpid()": "reads its process id",
    "import subprocess; OUT = subprocess.check_output(['echo'])": "starts a process",
    "import threading; threading.Thread(target=int).start()": "starts a thread",
    "import sqlite3; sqlite3.connect(':memory:').close()": "opens a connection",
    "FILE = open(__file__)": "leaves a file or a connection open",
    "open('written', 'a').close()": "changes a file",
    "import signal; signal.signal(signal.SIGTERM, print)": "sets a signal handler",
    "from airflow.sdk import Variable; Variable.get('key', None)": "reads a Variable or a connection",
    "from airflow.sdk import get_parsing_context; get_parsing_context()": "asks which task it is loaded for",
    "import not_installed": "runs code that is not installed",
    "raise KeyError": "raises KeyError outside a task",
}
STABLE = [
    "import datetime; DAY = datetime.datetime(2024, 1, 1).strftime('%F')",
    "import time\ndef later(): return time.time()",
    "import numpy\ndef later(): return numpy.datetime64('now')",
    f"{MODEL}    at: datetime = Field(default_factory=datetime.now)\nLIMITS = datetime.min, date.max, 10**400",
    "import random; RNG = random.Random(); FIXED = random.Random(1).random()",
    "import logging, tempfile; logging.warning(tempfile.gettempdir())",
    "import os; assert os.stat in os.supports_dir_fd",
    "import builtins; NAMES = dict(vars(builtins))",
    "import socket; socket.socket().close()",
    "import pandas, boto3, requests, sqlalchemy",
]
#: Each makes the path of the file `old` as it would for a call to C, without opening it in Python.
READ_BY_COMPILED_CODE = {
    "c_constant": "PARTS = 'ROOT/old'.encode()",
    "c_joined": "import os; os.path.join(os.getcwd(), 'old').encode()",
    "c_global": "import os; PATH = f'{os.getcwd()}/old'",
    "c_environment": "import os; os.environ['SSL_CERT_FILE'].encode()",
    "c_certificates": "import ssl; ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_default_verify_paths()",
}
MODULES = {
    **READ_BY_COMPILED_CODE,
    **{f"volatile_{number}": text for number, text in enumerate(VOLATILE)},
    **{f"stable_{number}": text for number, text in enumerate(STABLE)},
    "reads": "import os; open('old').close(); os.path.exists('missing'); os.listdir('.')",
    "reads_new": "open('new').close()",
    "plain": "",
    "other": "",
    "clock": "import plain, time; AT = time.time()",
    "uses_clock": "import other, clock",
    "configures": "import plain, os; os.environ['MODE'] = str(os.getpid()); import other",
    "package/__init__": "import clock",
    "package/part": "",
}
CASES = {
    **{name: [name] for name in MODULES if "/" not in name},
    "importer": ["clock", "uses_clock"],
    "package": ["package.part", "other"],
}

OBSERVE = """
import json, os, sys
from windward.protocol.fork_server import ImportInputs
from windward.runner import import_observer, preload

events = []
on_audit_event = import_observer.ImportObserver._on_audit_event
import_observer.ImportObserver._on_audit_event = lambda *args: (events.append(args[1]), on_audit_event(*args))
preload.import_sdk()
import numpy, pydantic.main
for case, libraries in json.loads(sys.argv[1]).items():
    if not os.fork():
        import_observer.RECENT_CHANGE_SECONDS = 600 if case == "reads_new" else 0
        observer = preload.preload(libraries, ImportInputs({}, {}))
        events.clear()
        sys.audit('task')
        unfit = preload.cannot_preload_report(observer)
        found = {"volatile": unfit.volatile, "instead": unfit.instead} if unfit else {"volatile": {}}
        found |= {"files": list(observer.inputs.data_files), "later_events": events}
        print(json.dumps([case, found]), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("observed")


@pytest.fixture(scope="module")
def observed(root):
    (root / "site-packages" / "package").mkdir(parents=True)
    (root / "folder").mkdir()
    for name, text in MODULES.items():
        (root / "site-packages" / f"{name}.py").write_text(text.replace("ROOT", str(root)))
    for name in ("old", "new", "folder/not_installed.py"):
        (root / name).touch()
    paths = {"PYTHONPATH": f"{root}/site-packages:{root}/folder", "WINDWARD_HOME": str(root / "home")}
    paths["SSL_CERT_FILE"] = str(root / "old")
    command = [sys.executable, "-P", "-c", OBSERVE, json.dumps(CASES)]
    output = subprocess.check_output(command, cwd=root, env=clean_environment() | paths, text=True)
    return dict(map(json.loads, output.splitlines()))


def test_a_module_whose_import_can_give_another_result_is_volatile(observed):
    found = {text: list(observed[f"volatile_{n}"]["volatile"].values())[:1] for n, text in enumerate(VOLATILE)}
    assert found == {text: [why] for text, why in VOLATILE.items()}


def test_a_module_whose_import_always_gives_the_same_is_preloaded(observed):
    found = {text: observed[f"stable_{n}"]["volatile"] for n, text in enumerate(STABLE)}
    assert found == {text: {} for text in STABLE}


def test_files_that_are_read_listed_or_missing_are_inputs(observed, root):
    assert observed["reads"]["volatile"] == {}
    assert observed["reads"]["files"] == [str(root / name) for name in ("old", "missing", ".")]


@pytest.mark.parametrize("case", READ_BY_COMPILED_CODE)
def test_a_file_that_compiled_code_reads_is_an_input(observed, root, case):
    assert observed[case]["volatile"] == {}
    assert str(root / "old") in observed[case]["files"]


def test_the_observer_runs_no_code_in_tasks(observed):
    assert observed["plain"]["later_events"] == []


def test_a_file_that_has_just_changed_is_read_by_each_task(observed, root):
    assert observed["reads_new"]["volatile"] == {"reads_new": f"reads the changing file {root / 'new'}"}


@pytest.mark.parametrize(
    ("case", "preloaded"),
    [
        ("clock", ["plain"]),
        ("uses_clock", ["other", "plain"]),
        ("importer", ["plain", "other"]),
        ("package", ["plain", "other"]),
        ("configures", ["plain"]),
    ],
)
def test_the_modules_below_a_volatile_one_are_preloaded_unless_it_may_affect_them(observed, case, preloaded):
    assert observed[case]["instead"] == preloaded
