"""Runs each reproduction in docs/findings.md in a subprocess, and prints its output.

python benchmarks/findings.py [PATTERN ...]

With patterns, only the sections that match one of these regular expressions run.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FINDINGS_PATH = Path(__file__).parents[1] / "docs" / "findings.md"


def run_reproduction(section: str) -> str:
    """Run the first code block of `section`. Return the title, the output and any nonzero exit status."""
    title, code = section.splitlines()[0], re.findall(r"```python\n(.*?)```", section, re.S)[0]
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    error = (
        f"exit {process.returncode}: {process.stderr.strip().splitlines()[-1:]}" if process.returncode else ""
    )
    return f"{title}\n{process.stdout}{error}\n"


if __name__ == "__main__":
    pattern = "|".join(sys.argv[1:])
    sections = FINDINGS_PATH.read_text(encoding="utf-8").split("\n## ")
    selected = [section for section in sections if "```python" in section and re.search(pattern, section)]
    with ThreadPoolExecutor(4) as executor:
        print(*executor.map(run_reproduction, selected), sep="\n")
