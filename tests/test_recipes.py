import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_troubleshooting_recipe_has_its_test_in_the_cluster():
    page = (ROOT / "docs/troubleshooting.md").read_text().partition("## Alerts")[0]
    recipes = {title.lower().replace(" ", "_") for title in re.findall(r"^### (.*)", page, re.MULTILINE)}
    tests = (ROOT / "e2e/kind/test_troubleshooting.py").read_text()
    assert recipes and recipes == set(re.findall(r"^def test_(\w+)", tests, re.MULTILINE))
