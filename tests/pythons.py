"""Running a script or a module in a Python of its own, which comes from the fork server."""

import os
import tempfile
from contextlib import contextmanager
from subprocess import CompletedProcess

from minitrain.ranks.forks import start_python

RUN = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # even if the tests run in the background
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or under nohup
for stream in (sys.stdout, sys.stderr):
    stream.reconfigure(encoding="utf-8", newline="\\n")
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@contextmanager
def python_running(*arguments, folder=None):
    """Start `python *arguments` on one thread. Yield it, and a function that waits for its end."""
    arguments, environment = list(map(str, arguments)), os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        streams = None, out.fileno(), err.fileno()
        process = start_python(RUN, arguments, environment, streams, folder)

        def result():
            status = process.wait()
            out.seek(0)
            err.seek(0)
            return CompletedProcess(arguments, status, out.read().decode(), err.read().decode())

        try:
            yield process, result
        finally:
            process.kill()
            process.wait()


def run_python(*arguments, folder=None, check=True):
    with python_running(*arguments, folder=folder) as (_, result):
        ended = result()
    assert not (check and ended.returncode), ended.stdout + ended.stderr
    return ended
