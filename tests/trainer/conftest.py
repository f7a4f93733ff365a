import pytest

from tests import brief_recipe


@pytest.fixture(autouse=True, scope="module")
def whole_recipe():
    brief_recipe.use(brief_recipe.WHOLE)
    yield
    brief_recipe.use(brief_recipe.BRIEF)
