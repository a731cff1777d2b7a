import json

import pytest

from benchmarks import results, tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_saved_runs(page):
    assert "<!-- end -->" in page.read_text()
    assert tables.redrawn(page) == page.read_text(), "run `python -m benchmarks.tables`"


def test_the_runs_that_are_compared_are_from_one_machine():
    def machine(name):
        return json.loads((results.FOLDER / f"{name}.json").read_text())["machine"]

    assert machine("saturated") == machine("sustained") and machine("relay") == machine("relay-haproxy")
