"""A run's folder holds no secret and no absolute path, and can still be resumed."""

import json
import os
import shutil
from pathlib import Path

import nbformat
import pytest

import labkit as lk
from labkit.batch import runner
from labkit.batch.execution import Execution
from labkit.cli import main

TELLS_ALL = """
    import json
    from pathlib import Path
    from IPython.display import Markdown, display
    import labkit as lk

    def refused(x):
        raise OSError(f"{hub['password']} opens no {data}")

    print(api_token, hub, mirror, data, lk.__file__)
    display(Markdown(f"With {api_token} and {tokens} tokens, in {Path.cwd()}"))
    options = {"shapes": 8, "peers": [], "backend": "host", "rounds": 2}
    lk.sweep("abs", refused, **options).save("own")
    lk.sweep("abs", lambda x: abs(x) * (api_token == "hf_SECRET"), **options)
    lk.check("abs", refused, cases=lk.Case("float32[8]"), backend="host")
    Path("own/journal.txt").write_text(Path("out/journal.jsonl").read_text())
    json.loads(Path(data, api_token).read_text())
"""
DECLARED = "api_token = mirror = data = ''\nhub = None\ntokens = 1\npassword = 'sesame by default'"


def test_nothing_private_is_saved_and_a_changed_secret_is_measured_again(notebook, tmp_path, capsys):
    path = notebook("study", TELLS_ALL, parameters=DECLARED)
    written = nbformat.read(path, as_version=4)
    written.cells[1].metadata["tags"] = ["report"]
    nbformat.write(written, path)
    Path("p.json").write_text(
        json.dumps({"hub": {"password": 'it\'s "sesame"'}, "data": f"{tmp_path}/my data"})
    )
    given = "-p api_token hf_SECRET -p tokens 4096 -p mirror https://me:sesame2@example.org/x"
    assert (
        main(["run", path, *given.split(), "-f", str(tmp_path / "p.json"), "-o", str(tmp_path / "out")]) == 1
    )

    private = "SECRET", "sesame", tmp_path.name + "/", str(tmp_path.parent), str(Path(lk.__file__).parents[1])
    for file in filter(Path.is_file, [*Path("out").iterdir(), *Path("own").iterdir()]):
        assert not [word for word in private if word in file.read_text()], file
    assert "SECRET" not in "".join(capsys.readouterr())
    assert "-p tokens 4096" in Path("out/index.html").read_text()
    assert "With [redacted] and 4096 tokens" in Path("out/summary.md").read_text()
    nbformat.validate(nbformat.read("out/study.ipynb", as_version=4))
    assert lk.load("out").rows[1]["status"] == "ok"

    shutil.rmtree("own")
    assert main(["run", "--resume", "-o", "out", "-p", "api_token", "hf_OTHER"]) == 1
    assert lk.load("out").rows[1]["status"] == "wrong"


@pytest.fixture
def executed(monkeypatch):
    """The notebooks' paths and parameters, as they would have been run."""
    calls = []

    def execute(notebook, parameters, settings):
        calls.append((str(notebook.path), parameters))
        return Execution()

    monkeypatch.setattr(runner, "execute", execute)
    return calls


def test_a_resumed_run_gets_what_its_folder_lacks_or_asks_for_it(notebook, executed, monkeypatch, capsys):
    path = notebook("study", parameters="api_token = data = ''")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    given = ["-p", "api_token", "abc", "-p", "data", "/srv/data"]
    assert main(["run", path, *given, "-o", "out"]) == 0
    assert main(["run", "--resume", "-o", "out"]) == 0
    state = Path(os.environ["XDG_STATE_HOME"])
    assert {file.stat().st_mode & 0o777 for file in state.rglob("*.json")} == {0o600}

    shutil.rmtree(state)  # as on another machine
    for arguments, lacking in (([], "study.ipynb"), ([path], "api_token"), ([path, *given[:3]], "data")):
        assert main(["run", "--resume", "-o", "out", *arguments]) == 2
        assert lacking in capsys.readouterr().err
    assert main(["run", "--resume", "-o", "out", path, *given]) == 0
    assert main(["run", "--resume", "-o", "out"]) == 0
    assert executed == [(path, {"api_token": "abc", "data": "/srv/data"})] * 4
