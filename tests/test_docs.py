"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.unsampled
@pytest.mark.parametrize("page", sorted(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_python_samples_run_in_order(page):
    # In a process of their own, since they change JAX's settings.
    done = subprocess.run(
        [sys.executable, "-c", code_of(page)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    if page.name == "architecture.md":  # Its figures are what its samples print.
        for shown in re.findall(r"^```text\n(.*?)^```", page.read_text(), re.M | re.S):
            assert " ".join(shown.split()) in " ".join(done.stdout.split())


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
