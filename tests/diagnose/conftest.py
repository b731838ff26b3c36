import json
import sys

import pytest
import yaml

from kpx.cli.main import main


class Kpx:
    """Runs a command in this process, on manifests."""

    def __init__(self, path, monkeypatch, capsys):
        self.path, self._monkeypatch, self._capsys = path, monkeypatch, capsys

    def write(self, *objects):
        self.path.write_text(yaml.safe_dump_all(objects))

    def run(self, *arguments):
        self._monkeypatch.setattr(sys, "argv", ["kpx", *arguments, "-f", str(self.path)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *self._capsys.readouterr()

    def json(self, *arguments):
        _, out, err = self.run(*arguments, "-o", "json")
        assert out, err
        return json.loads(out)


@pytest.fixture
def kpx(tmp_path, monkeypatch, capsys):
    # The machine that runs the tests is no node, whatever rules it has.
    monkeypatch.setattr("kpx.dataplane.backends.installed", lambda: None)
    return Kpx(tmp_path / "objects.yaml", monkeypatch, capsys)
