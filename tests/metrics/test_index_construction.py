"""A metric selects its search back end, so no other package may bypass `build_index`."""

import ast
from pathlib import Path

import nnfuse


def test_only_search_and_metrics_construct_an_index():
    package_directory = Path(nnfuse.__file__).parent
    constructing_packages = {
        path.relative_to(package_directory).parts[0]
        for path in package_directory.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Index", "search.Index")
    }
    assert constructing_packages == {"metrics", "search"}
