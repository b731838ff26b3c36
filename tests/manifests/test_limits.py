import resource
import subprocess
import sys

import pytest

from kpx.documents import json_parser, yaml_parser
from kpx.documents.source import TextFile
from kpx.errors import InputError

OBJECTS = "limit of 250,000 objects"
# The start of a file, what is repeated up to 16 MiB, its end, and why it is refused.
FLOODS = {
    "yaml documents": ("", "{}\n---\n", "", "has no kind"),
    "yaml list": ("kind: List\nitems:\n", "- {}\n", "", OBJECTS),
    "yaml field": ("kind: ConfigMap\ndata:\n", "- {}\n", "", "limit of 500,000 values in one object"),
    "json stream": ('{"kind": "Pod"}\n', "{}\n", "", OBJECTS),
    "json list": ('{"kind": "List", "items": [', "{},", "{}]}", OBJECTS),
    "json array": ("[", "{},", "{}]", OBJECTS),
    "json with separators": ('{"kind": "Pod"}\n', "---\n{}\n", "", OBJECTS),
}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


@pytest.mark.parametrize(("start", "unit", "end", "reason"), FLOODS.values(), ids=FLOODS)
def test_sixteen_megabytes_of_empty_objects_are_refused_within_two_gigabytes(start, unit, end, reason):
    done = subprocess.run(
        [sys.executable, "-m", "kpx", "check", "-f", "-"],
        input=start + unit * ((16 << 20) // len(unit)) + end,
        capture_output=True,
        text=True,
        preexec_fn=cap_memory,
    )
    assert done.returncode == 2 and done.stderr.startswith("kpx: <stdin>:") and reason in done.stderr


@pytest.fixture
def count(monkeypatch):
    for parser in (json_parser, yaml_parser):
        monkeypatch.setattr(parser, "MAX_OBJECTS", 4)
        monkeypatch.setattr(parser, "MAX_VALUES", 30)
    return lambda text: len(list(TextFile("f", text.encode()).documents()))


@pytest.mark.parametrize("comment", ["", "# yaml\n"])
def test_only_documents_and_the_items_of_lists_count_as_objects(count, comment):
    assert count(comment + '{"items": [{}, {}, {}], "endpoints": [{}, {}, {}, {}, {}]}') == 1
    with pytest.raises(InputError, match="objects in one file"):
        count(comment + '{"items": [{}, {}, {}, {}]}')


@pytest.mark.parametrize("comment", ["", "# yaml\n"])
def test_the_values_of_a_file_are_limited_too(count, comment):
    assert count(comment + f'{{"a": {[1] * 29}}}') == 1
    with pytest.raises(InputError, match="values in one file"):
        count(comment + f'{{"a": {[1] * 30}}}')
