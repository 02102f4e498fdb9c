"""Rewrites the completions, the command reference, and the output shown in the manual."""

import tempfile
from pathlib import Path

from scripts.manual import PAGES, run_page
from scripts.reference import generated_files

if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
    for page in PAGES:
        with tempfile.TemporaryDirectory() as folder:
            page.write_text(run_page(page, Path(folder).resolve()))
