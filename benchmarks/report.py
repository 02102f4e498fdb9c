"""Repeating measurements, and showing them as Markdown and JSON."""

import importlib.metadata
import json
import os
import platform
import statistics
import sys


class Report:
    def __init__(self, runs):
        self.runs, self.tables, self.samples = runs, {}, {}

    def median(self, label, measure, *args, **kwargs):
        """The median of each figure in the dict that `measure` returns. A label is measured only once."""
        if label not in self.samples:
            print(f"measuring {label}", file=sys.stderr, flush=True)
            self.samples[label] = [measure(*args, **kwargs) for _ in range(self.runs)]
        runs = self.samples[label]
        return {
            name: statistics.median(run[name] for run in runs)
            for name in runs[0]
            if runs[0][name] is not None
        }

    def add(self, title, row):
        self.tables.setdefault(title, []).append(row)

    def markdown(self):
        lines = []
        for title, rows in self.tables.items():
            columns = list(dict.fromkeys(name for row in rows for name in row))
            numeric = {name for row in rows for name in row if isinstance(row[name], int | float)}
            lines += [f"### {title}", "", _line(columns)]
            lines.append(_line("--:" if name in numeric else "---" for name in columns))
            lines += [_line(_cell(row.get(name)) for name in columns) for row in rows]
            lines.append("")
        return "\n".join(lines)

    def save(self, path):
        facts = {
            "command": sys.argv[1:],
            "machine": {"platform": platform.platform(), "cores": os.cpu_count()},
            "python": platform.python_version(),
            "packages": {package.name: package.version for package in importlib.metadata.distributions()},
            "tables": self.tables,
            "samples": self.samples,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(facts, indent=1) + "\n")


def against(ratio, target):
    """The closing columns of a row. A ratio is always "times as good", so more is better."""
    met = None if ratio is None or target is None else "yes" if ratio >= target else "NO"
    return {"Ratio": ratio, "Target": target, "Met": met}


def _line(cells):
    return "| " + " | ".join(cells) + " |"


def _cell(value):
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else value
