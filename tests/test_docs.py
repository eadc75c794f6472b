import re

import pytest
from instance import ROOT

from windward.runner.dagbag import DagBag

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/authoring.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("source", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_of_the_authoring_guide_runs(own_home, tmp_path, source):
    (tmp_path / "example.py").write_text(source, "utf-8")

    bag = DagBag(tmp_path / "example.py")

    assert bag.import_errors == {}
    assert [dag.test().state for dag in bag.dags.values()] == ["success"]


def test_every_link_leads_to_a_file():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]

    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
