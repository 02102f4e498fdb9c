"""Find the programs that the tests run, and say how to install those that are missing."""

import glob
import os
import re
import shutil
import sys

# program: (Debian package, Homebrew formula)
PACKAGES = {
    "initdb": ("postgresql", "postgresql"),
    "redis-server": ("redis-server", "redis"),
    "pgbouncer": ("pgbouncer", "pgbouncer"),
    "openssl": ("openssl", "openssl"),
    "zsh": ("zsh", "zsh"),
    "fish": ("fish", "fish"),
    "git": ("git", "git"),
    "promtool": ("prometheus", "prometheus"),
}
OTHER_NAMES = {"redis-server": ["valkey-server"]}
USUAL_PLACES = [
    "/usr/lib/postgresql/*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/opt/homebrew/bin",
    "/usr/local/bin",
    "/usr/sbin",
]


class MissingProgram(Exception):
    """A test that raises this is skipped on a developer's machine, and fails in CI."""


def install_line(programs):
    debian, homebrew = zip(*(PACKAGES[program] for program in programs), strict=True)
    if sys.platform == "darwin":
        return "brew install " + " ".join(homebrew)
    return "sudo apt-get install " + " ".join(debian)


def locate(program):
    """The program's path or None, looking in $SEQCTL_TEST_BIN, then on PATH, then in the usual places."""
    places = [os.environ.get("SEQCTL_TEST_BIN"), *os.get_exec_path()]
    for pattern in USUAL_PLACES:
        places += sorted(glob.glob(pattern), key=_version, reverse=True)
    for place in filter(None, places):
        for name in [program, *OTHER_NAMES.get(program, [])]:
            if path := shutil.which(name, path=place):
                return os.path.abspath(path)
    return None


def require(program):
    if path := locate(program):
        return path
    raise MissingProgram(f"{program} is not installed: {install_line([program])}")


def _version(path):
    return [int(number) for number in re.findall(r"\d+", path)]
