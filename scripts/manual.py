"""Runs the examples of a page of the manual, in order, in an empty folder.

- A `python` or `toml` block that starts with a file name as a comment is saved under that name. Any other
  `python` block is executed, and any other `toml` block is read as seqctl.toml.
- Each `$` line of a `console` block runs on an 80-column terminal, and must exit 0 unless it ends with
  `# exits N`. A question is answered with y.
- `<!-- setup: COMMAND -->` runs unseen, and `$CHECKOUT` in it is the repository.
"""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

from seqctl.settings import load_settings

CHECKOUT = Path(__file__).resolve().parent.parent
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]

_EXAMPLE = re.compile(r"^```(python|toml|console)\n(.*?)^```$|^<!-- setup: (.*?) -->$", re.M | re.S)


class Session:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SEQ_")}
        self.environment |= {"CHECKOUT": str(CHECKOUT), "COLUMNS": "80", "TERM": "dumb", "TZ": "UTC"}
        self.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def shell(self, command):
        """What the terminal showed."""
        if command.startswith("cd "):
            self.folder /= command[3:]
            return ""
        ours, theirs = pty.openpty()
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 50, 80, 0, 0))
        terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        shown = b""
        with subprocess.Popen(
            command, shell=True, cwd=self.folder, env=self.environment, **terminal
        ) as child:
            os.close(theirs)
            with suppress(OSError):  # Linux reports the end of a terminal as an error
                while chunk := os.read(ours, 65536):
                    shown += chunk
                    if shown.endswith(b"[y/N]: "):
                        os.write(ours, b"y\n")
        os.close(ours)
        text = re.sub(r"\x1b\[[0-9;]*m", "", shown.decode()).replace("\r\n", "\n")
        expected = re.search(r"# exits (\d+)$", command)
        if child.returncode != (int(expected[1]) if expected else 0):
            raise RuntimeError(f"{command} exited with {child.returncode}:\n{text}")
        return text.replace(f"{self.folder}/", "")

    def example(self, match):
        language, body, setup = match.groups()
        if setup:
            self.shell(setup)
        elif language == "console":
            commands = [line[2:] for line in body.splitlines() if line.startswith("$ ")]
            return "```console\n" + "\n".join(f"$ {line}\n{self.shell(line)}" for line in commands) + "```"
        elif named := re.match(r"# (\w+\.(py|toml))\n", body):
            (self.folder / named[1]).write_text(body)
        elif language == "toml":
            (self.folder / "example.toml").write_text(body)
            load_settings(self.folder / "example.toml")
        else:
            (self.folder / "example.py").write_text(body)
            self.shell("python example.py")
        return match[0]


def run_page(page, folder):
    """The page's text, with the output that its commands have now."""
    return _EXAMPLE.sub(Session(folder).example, page.read_text())
