"""Install the servers and shells that the tests need if root on Debian; otherwise print how to."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import PACKAGES, install_line, locate

SERVICE_POLICY = Path("/usr/sbin/policy-rc.d")


@contextmanager
def services_held_back():
    """Debian starts a server on install unless this script forbids it. One already there has the say."""
    if SERVICE_POLICY.exists():
        yield
        return
    SERVICE_POLICY.write_text("#!/bin/sh\nexit 101\n")
    try:
        SERVICE_POLICY.chmod(0o755)
        yield
    finally:
        SERVICE_POLICY.unlink()


def main() -> None:
    missing = [program for program in PACKAGES if not locate(program)]
    if not missing:
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        print(f"Tests that need {', '.join(missing)} will be skipped. To run them: {install_line(missing)}")
        return
    packages = [PACKAGES[program][0] for program in missing]
    print("Installing", *packages, flush=True)
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    subprocess.run(["apt-get", "-qq", "update"], env=env, check=True)
    with services_held_back():
        subprocess.run(
            ["apt-get", "-qq", "install", "--no-install-recommends", *packages], env=env, check=True
        )


if __name__ == "__main__":
    main()
