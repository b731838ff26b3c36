"""The released Python API may grow, but no call that worked may break. python_api.json records it."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from tests.python_api import MODULES, entries

RELEASED = json.loads(Path(__file__).with_name("python_api.json").read_text())


def accepts(old, new):
    """Every old parameter keeps its name, kind, place and default, and every new one is optional."""
    places = [[p.rstrip("=") for p in each if not p.startswith("*,")] for each in (old, new)]
    return (
        places[1][: len(places[0])] == places[0]
        and all(p in new or p + "=" in new for p in old)
        and all(p in old or p.endswith("=") or (p[0] == "*" and p[1] != ",") for p in new)
    )


def keeps(old, new):
    if "parameters" in old:
        return "parameters" in new and accepts(old["parameters"], new["parameters"])
    if "choices" in old:
        return set(old["choices"]) <= set(new.get("choices", ()))
    return old.get("value") == new.get("value")


@pytest.mark.parametrize("name", sorted({key.partition(":")[0] for key in RELEASED}))
def test_a_released_module_keeps_every_public_name_and_signature(name):
    module = import_module(name)
    released = {key.partition(":")[2]: old for key, old in RELEASED.items() if key.startswith(name + ":")}
    current = {}
    for key in released:
        if hasattr(module, key):
            current |= entries(module, key)
    assert [key for key in released if key not in current] == []
    assert {key: (old, current[key]) for key, old in released.items() if not keeps(old, current[key])} == {}


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (["a", "b=", "c="], True),
        (["a=", "b=", "*,c="], True),
        (["a", "c=", "b="], False),
        (["a", "b"], False),
        (["a", "b=", "*,c"], False),
        (["a", "*,b="], False),
        (["x", "b="], False),
        (["a"], False),
    ],
)
def test_only_a_signature_that_takes_every_old_call_counts_as_kept(new, compatible):
    assert accepts(["a", "b="], new) is compatible


def test_the_manual_names_every_module():
    manual = (Path(__file__).parents[1] / "docs/python-api.md").read_text()
    assert [name for name in (*MODULES, "kpx.plan.*") if f"`{name}`" not in manual] == []


def test_the_manuals_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(Path(__file__).parents[1])
    exec(Path("docs/python-api.md").read_text().partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out == "demo/web 10.96.0.10:80/TCP 2\n"
