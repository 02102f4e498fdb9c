"""The manual's examples run, and what it points at exists."""

import re
import shlex

import pytest

from scripts.manual import CHECKOUT, PAGES, run_page
from scripts.reference import generated_files
from seqctl.cli.completion import walk


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    def commands(text):
        return re.findall(r"^\$ .*", text, re.M)

    assert commands(run_page(page, tmp_path)) == commands(page.read_text())


def test_generated_files_are_current():
    assert not [path.name for path, text in generated_files().items() if path.read_text() != text], (
        "run: make docs"
    )


def test_links_and_named_tests_exist():
    tests = "".join(path.read_text() for path in CHECKOUT.glob("tests/**/*.py"))
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
        for name in re.findall(r"`(test_\w+)`", page.read_text()):
            assert f"def {name}(" in tests, f"{page.name} names {name}"


def test_the_example_in_each_help_parses():
    for node in walk():
        for line in (
            node.command.epilog.splitlines()[2:] if not hasattr(node.command, "list_commands") else ()
        ):
            arguments = shlex.split(re.split(" && | > ", line.partition(node.path)[2])[0])
            assert node.path in line
            node.command.make_context(node.path, arguments)
