import json
import sys
import warnings

import pytest

from xce import cli


@pytest.fixture
def xce(capsys, monkeypatch, tmp_path):
    """Runs the xce command in this process, checks its exit code, and gives its output or else its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)

    warnings.filterwarnings("ignore", "Cyclopts application invoked without tokens")

    def run(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["xce", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        out, err = capsys.readouterr()
        assert end.value.code == code, err
        return json.loads(out) if "--json" in words and out else out or err

    return run
