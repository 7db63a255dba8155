"""The documentation's links resolve, and the examples in CONTRIBUTING.md run."""

import io
import re
from pathlib import Path

import pandas as pd
import pytest

from nnfuse.classifiers import CLASSIFIERS
from nnfuse.metrics import METRICS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        file_name, _, anchor = link.partition("#")
        target = page.parent / file_name if file_name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_contributing_examples_work_in_fit_and_predict(cli, monkeypatch):
    namespace = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.S):
        exec(example, namespace)
    monkeypatch.setitem(METRICS, "clark", namespace["Clark"])
    monkeypatch.setitem(CLASSIFIERS, "balanced", namespace["Balanced"]())
    assert {"clark", "balanced"} <= set(cli("list").stdout.split())

    Path("train.csv").write_text("x,y,class\n1,1,a\n2,3,a\n3,2,a\n4,4,b\n")
    Path("new.csv").write_text("x,y\n2,2\n")
    cli("fit", "train.csv", "-o", "model", "--classifier", "balanced", "--metric", "clark", "-k", "4", "--no-cv")
    predictions = pd.read_csv(io.StringIO(cli("predict", "model", "new.csv").stdout))
    assert predictions[["probability_a", "probability_b"]].round(6).to_numpy().tolist() == [[0.5, 0.5]]
