import pytest
from click.testing import CliRunner

from proxy.cli import main
from tests.recipes.scripts import RECIPES

FILES = sorted(RECIPES.glob("*.yaml"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_recipe_passes_check(path):
    result = CliRunner().invoke(main, ["check", str(path)])
    assert result.exit_code == 0, result.output


def test_the_index_links_to_every_recipe():
    index = (RECIPES.parents[1] / "docs" / "recipes.md").read_text()
    assert FILES
    assert [path.name for path in FILES if f"(../config/recipes/{path.name})" not in index] == []
