"""What every server shares: a port, a directory, a process to stop, crash or freeze, and the cleaning up."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.programs import require
from tests.support.waiting import wait_for

HOST = "127.0.0.1"

# Each line on stdin lists the server's processes. Stdin ends only when the server's owner has died.
JANITOR = """
while read -r line; do pids=$line; done
if [ -n "$pids" ]; then kill -CONT $pids; kill -"$1" ${pids%% *}; sleep 1; fi
rm -rf "$2"
"""


class Server:
    """A subclass writes its files, sets `command`, implements `answers` and calls `start`."""

    stop_signal = signal.SIGTERM
    discard_signal = signal.SIGKILL  # the quickest end that leaves nothing outside the directory

    def __init__(self):
        self.process = None
        self.directory = Path(tempfile.mkdtemp(prefix=f"seqctl-{type(self).__name__.lower()}-"))
        self.log_path = self.directory / "server.log"
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", JANITOR, "janitor", self.discard_signal.name[3:], self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._launch_options = {
            "cwd": self.directory,
            "env": {"PATH": os.defpath, "LC_ALL": "C"},
            "stdin": subprocess.DEVNULL,
            "stderr": subprocess.STDOUT,
        }
        if os.geteuid() == 0:  # Postgres and PgBouncer refuse to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            self._launch_options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._reservation, self.port = reserve_port()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def answers(self):
        raise NotImplementedError

    def start(self):
        """Start on the same port and files as before, and wait until it answers."""
        if self.process:
            return
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, start_new_session=True, **self._launch_options
            )
        self._tell_janitor([self.process])
        wait_for(lambda: self.process.poll() is not None or self.answers(), 60, what=self.command[0])
        if self.process.returncode is not None:
            self._reap()
            raise RuntimeError(f"{self.command[0]} did not start:\n{self.log_path.read_text()[-2000:]}")

    def stop(self):
        """Shut down cleanly."""
        self._end(self.stop_signal)

    def restart(self):
        self.stop()
        self.start()

    def crash(self):
        """SIGKILL all its processes. `start()` brings it back."""
        family = self.freeze()
        _signal_all(family, signal.SIGKILL)
        self._reap()
        wait_for(lambda: not any(map(_is_alive, family)), what="the server's processes to die")

    def freeze(self):
        """SIGSTOP all its processes: connections stay open and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)  # first, so that it forks no more
        family = self.processes()
        self._tell_janitor(family)
        _signal_all(family, signal.SIGSTOP)
        return family

    def thaw(self):
        _signal_all(self.processes(), signal.SIGCONT)
        self._tell_janitor([self.process])

    def processes(self):
        """The main process, then its children."""
        main = psutil.Process(self.process.pid)
        return [main, *main.children(recursive=True)]

    def close(self):
        if self._janitor.returncode is not None:
            return
        self._end(self.discard_signal)
        self._reservation.close()
        self._janitor.kill()
        self._janitor.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _end(self, how):
        if self.process:
            self.thaw()
            self.process.send_signal(how)
            self._reap()

    def _reap(self):
        self.process.wait(60)
        self.process = None
        self._tell_janitor([])

    def _tell_janitor(self, processes):
        self._janitor.stdin.write(" ".join(str(process.pid) for process in processes).encode() + b"\n")

    def _run(self, *command):
        """Run a set-up command as the server's user, in its directory."""
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **self._launch_options)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}")

    def _write(self, name, lines):
        path = self.directory / name
        path.write_text("".join(f"{line}\n" for line in lines))
        owner = self.directory.stat()
        os.chown(path, owner.st_uid, owner.st_gid)
        return path

    def _make_certificate(self):
        """Return a self-signed certificate for loopback, which clients trust as its own CA, and its key."""
        certificate, key = self.directory / "server.crt", self.directory / "server.key"
        options = [
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "2",
            "-subj",
            "/CN=localhost",
            "-addext",
        ]
        names = f"subjectAltName=IP:{HOST},DNS:localhost"
        self._run(require("openssl"), *options, names, "-out", certificate, "-keyout", key)
        key.chmod(0o600)
        return certificate, key


def reserve_port():
    """Return a socket and its free port, on which connections are refused until a server listens there.

    On Linux the socket keeps the port from being handed out again, also while its server is stopped.
    Other systems would keep the server from it as well, so there the socket is closed.
    """
    holder = socket.socket()
    holder.bind((HOST, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return holder, port


def _signal_all(processes, how):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
