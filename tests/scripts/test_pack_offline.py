import ast
import runpy
from pathlib import Path

import pytest

convert_source = runpy.run_path(str(Path(__file__).parents[2] / "scripts/pack-offline"))["convert_source"]

SOURCE = '''
"""The docstring."""
class Node:
    def get_parent(self) -> Node:
        try:
            return list(map(max, [1], [2], strict=True))
        except KeyError, ValueError:
            raise
'''


def test_source_is_converted_for_python_3_12():
    converted = convert_source(SOURCE)
    assert ast.get_docstring(ast.parse(converted, feature_version=(3, 12))) == "The docstring."
    assert "from __future__ import annotations" in converted and "strict" not in converted


def test_annotations_of_nested_routes_stay_evaluated():
    assert "__future__" not in convert_source("def build():\n    @app.get('/')\n    def read(key: Key): ...")


def test_syntax_with_no_equivalent_is_refused():
    with pytest.raises(SyntaxError):
        convert_source("message = t'{name}'")
