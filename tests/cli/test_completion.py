"""Each script, in its real shell."""

import os
import pty
import select
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import require
from tests.support.waiting import wait_for

FOLDER = Path(__file__).parents[2] / "completions"
CASES = {
    "seqctl bac": "backoff",
    "seqctl --db jobs dead req": "requeue",
    "seqctl dead requeue --dr": "--dry-run",
    "seqctl jobs list --state det": "detached",
}


@pytest.mark.parametrize(("typed", "completed"), CASES.items())
def test_bash(typed, completed):
    call = f'COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}; _seqctl; echo "${{COMPREPLY[@]}}"'
    command = ["bash", "-c", f'source "$0"; PATH=; {call}', FOLDER / "seqctl.bash"]
    assert subprocess.check_output(command, text=True).split() == [completed]


@pytest.mark.parametrize(("typed", "completed"), CASES.items())
def test_fish(typed, completed):
    command = [require("fish"), "--no-config", "-c", 'source $argv[1]; complete -C "$argv[2]"']
    offered = subprocess.check_output([*command, FOLDER / "seqctl.fish", typed], text=True)
    assert [line.split("\t")[0] for line in offered.splitlines()] == [completed]


def test_zsh(tmp_path):
    (tmp_path / ".zshrc").write_text(
        f"fpath=('{FOLDER}' $fpath); bindkey -e; autoload compinit; compinit -u -D; PS1=ready"
    )
    ours, theirs = pty.openpty()
    environment = os.environ | {"ZDOTDIR": str(tmp_path), "TERM": "xterm"}
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "start_new_session": True}
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text.encode() in screen

    with subprocess.Popen([require("zsh"), "-d", "-i"], env=environment, **terminal) as shell:
        try:
            wait_for(lambda: shows("ready"))
            for typed, completed in CASES.items():
                # Complete the line, then go to its start and make it an echo.
                os.write(ours, f"{typed}\t\x05:end\x01echo \n".encode())
                expected = f"{typed.rpartition(' ')[0]} {completed}:end\r\n"
                wait_for(lambda expected=expected: shows(expected), what=screen)
        finally:
            shell.kill()
            os.close(ours), os.close(theirs)
