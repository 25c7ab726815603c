import re
from pathlib import Path

import pytest

from tools.write_op_reference import op_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for link in re.findall(r"\]\(([\w/.-]+\.md)\)", text):
        assert (page.parent / link).exists()


def test_the_op_reference_is_current():
    assert (ROOT / "docs/ops.md").read_text(encoding="utf-8") == op_reference()
