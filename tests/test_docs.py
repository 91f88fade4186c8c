import pathlib
import re

import pytest

from jaxgk.ops import registry

ROOT = pathlib.Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, monkeypatch):
    monkeypatch.setattr(registry, "EXPANSIONS", {})
    names = {}
    exec("\n".join(EXAMPLES[page]), names)
    assert "jaxgk" in names


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
