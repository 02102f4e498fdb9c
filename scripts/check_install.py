"""Install seqctl each way a user can, outside the checkout, and run the demo and the README's example."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = [sys.executable, "-m", "uv", "--quiet"]
OLDEST_PYTHON = (3, 11)
COMPLETIONS = [
    "share/bash-completion/completions/seqctl",
    "share/zsh/site-functions/_seqctl",
    "share/fish/vendor_completions.d/seqctl.fish",
]
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("SEQ_", "PYTHONPATH"))}


def run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(
        command, cwd=cwd, env=ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def pythons() -> dict[tuple[int, ...], Path]:
    """The released, working interpreters on PATH and under pyenv, by version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = {tuple(sys.version_info[:2]): Path(sys.executable)}
    for directory in [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")]:
        for path in directory.glob("python3.*[0-9]"):
            reply = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if version := re.fullmatch(r"Python (\d+)\.(\d+)\.\d+\s*", reply):
                found.setdefault((int(version[1]), int(version[2])), path)
    return found


def install(home: Path, source: str, python: Path, resolution: str) -> Path:
    # Resolved from pyproject.toml: to an install of a wheel, our dependencies are not "direct".
    venv, pins = home / "venv", home / "pins.txt"
    run(*UV, "venv", "--python", python, venv, cwd=home)
    options = ["--python", venv, "--resolution", resolution, "--output-file", pins]
    run(*UV, "pip", "compile", ROOT / "pyproject.toml", *options, cwd=home)
    run(*UV, "pip", "install", "--python", venv, "--requirements", pins, source, cwd=home)
    return venv


def check_files(venv: Path) -> None:
    [site] = venv.glob("lib/python*/site-packages")
    expected = [venv / name for name in COMPLETIONS]
    for pattern in "*.sql", "*.lua", "py.typed":
        if not (sources := list((ROOT / "seqctl").rglob(pattern))):
            sys.exit(f"The checkout has no {pattern}")
        expected += [site / source.relative_to(ROOT) for source in sources]
    if missing := [str(path.relative_to(venv)) for path in expected if not path.is_file()]:
        sys.exit(f"Not shipped: {', '.join(missing)}")


def check_use(venv: Path, home: Path) -> None:
    seqctl, project = venv / "bin/seqctl", home / "project"
    version = run(venv / "bin/python", "-c", "import seqctl; print(seqctl.__version__)", cwd=home)
    if version not in run(seqctl, "--version", cwd=home):
        sys.exit(f"seqctl --version does not show {version}")
    run(seqctl, "demo", cwd=home)

    if not (example := re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)):
        sys.exit("README.md has no Python example")
    project.mkdir()
    (project / "tasks.py").write_text(example[1])

    def has_work() -> bool:
        stats = run(seqctl, "queues", "stats", "--json", cwd=project)
        return bool(re.search(r'"(depth|dead|failed)":\s*[1-9]', stats))

    run(seqctl, "init", "--app", "tasks:app", cwd=project)
    run(venv / "bin/python", "tasks.py", cwd=project)
    if not has_work():
        sys.exit("The README's example enqueued nothing")
    run(seqctl, "worker", "--drain", cwd=project)
    if has_work():
        sys.exit("The worker did not finish the README's example")


def main() -> None:
    available = pythons()
    if OLDEST_PYTHON not in available:
        sys.exit("Python 3.11 was not found on PATH or under pyenv")
    with tempfile.TemporaryDirectory(prefix="seqctl-install-") as name:
        scratch = Path(name)
        run(*UV, "build", "--out-dir", scratch / "dist", ROOT, cwd=scratch)
        sources = {
            "wheel": str(next(scratch.glob("dist/*.whl"))),
            "sdist": str(next(scratch.glob("dist/*.tar.gz"))),
            "git": f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT)}",
        }
        cases = [("wheel", OLDEST_PYTHON, "lowest-direct")]
        versions = sorted({OLDEST_PYTHON, max(available)})
        cases += [(kind, version, "highest") for version in versions for kind in sources]
        for kind, version, resolution in cases:
            print(f"{kind}, Python {version[0]}.{version[1]}, {resolution} dependencies", flush=True)
            home = Path(tempfile.mkdtemp(dir=scratch))
            venv = install(home, sources[kind], available[version], resolution)
            check_files(venv)
            check_use(venv, home)
    print(f"All {len(cases)} installs work.")


if __name__ == "__main__":
    main()
