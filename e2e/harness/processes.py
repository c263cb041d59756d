"""Processes that a test starts, with their output in files, ended by id when the test is over."""

import itertools
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from e2e.harness.host import wait_until


def clean_environment(extra=None):
    """Without the settings of whoever runs the tests, above all their cluster."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WARMROUTE_", "KUBE"))}
    return inherited | {"KUBECONFIG": os.devnull} | {name: str(value) for name, value in (extra or {}).items()}


def _default_signals():
    """Tests that run in the background or under nohup inherit these as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Process:
    def __init__(self, command, log_stem, env=None, **options):
        self._out, self._err = log_stem.with_suffix(".out"), log_stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=clean_environment(env),
                start_new_session=True,
                preexec_fn=_default_signals,
                **options,
            )

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    def wait_for(self, pattern, timeout_s=60):
        def search():
            ended = self.popen.poll() is not None
            found = re.search(pattern, self.stderr + self.stdout)
            assert found or not ended, f"it ended before printing {pattern!r}:\n{self.stderr[-6000:]}"
            return found

        return wait_until(search, lambda: f"{pattern!r} in:\n{self.stderr[-6000:]}", timeout_s)

    def url(self, timeout_s=60):
        """Where it serves HTTP, from the line that it prints when it is ready."""
        return self.wait_for(r"at (http://[\d.]+:\d+)/(v1|metrics)", timeout_s)[1]

    def descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def end(self, number, timeout_s=30):
        self.popen.send_signal(number)
        return self.popen.wait(timeout_s)

    def kill(self):
        if self.popen.poll() is None:
            for process in [psutil.Process(self.popen.pid), *self.descendants()]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()


class Processes:
    def __init__(self, folder):
        self._folder = folder
        self._started = []
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()

    def start(self, *command, env=None, **options):
        # What a killed process leaves in its temporary folder goes away with the test's.
        env = {"TMPDIR": self._folder} | (env or {})
        process = Process(command, self._folder / f"process-{next(self._numbers)}", env, **options)
        self._started.append(process)
        return process

    def warmroute(self, *arguments, python=sys.executable, **options):
        return self.start(python, "-P", "-m", "warmroute", *arguments, **options)


def survivors(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]
