"""What is saved holds no secret and no absolute path, and all else as it was."""

import base64
from pathlib import Path

import pytest

import labkit as lk
from labkit.runs.folder import Journal, read_folder
from labkit.runs.redaction import redacted, withholding
from labkit.runs.secrets import secrets_among
from tests.made_up_runs import row, run_of, verdict


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("labkit run -p api_token abc -p tokens 4096", "labkit run -p api_token [redacted] -p tokens 4096"),
        ("train --password 'a b' --key_dim 64", "train --password '[redacted]' --key_dim 64"),
        ("401 for hf_SECRET.", "401 for [redacted]."),
        ("{'db': {'Password': 'x'}}", "{'db': {'Password': '[redacted]'}}"),
        ('apiKey: str = "abc"', 'apiKey: str = "[redacted]"'),
        ("params='depth=3 token=abc'", "params='depth=3 token=[redacted]'"),
        ("Authorization: Basic dXNlcjpwdw==", "Authorization: [redacted] [redacted]"),
        ("https://me:p@ss@example.org/a?x=abc b", "https://[redacted]@example.org/a?[redacted] b"),
        ('File "/home/me/my work/k.py", line 3', 'File ".../k.py", line 3'),
        ("File \x1b[32m/opt/lib/k.py:3\x1b[0m", "File .../k.py:3"),
        ("/tmp/a/k.cu(3): error in -I/opt/cuda/include", ".../k.cu(3): error in -I.../include"),
        ("/usr/bin/ld: cannot find a/b", ".../ld: cannot find a/b"),
        ("file:///srv/x.csv and PATH=/a/b:/c/d", "file://.../x.csv and PATH=.../b:.../d"),
        (r"in /data/my\_runs/a.csv", "in .../a.csv"),
        ("run /study.ipynb in /tmp", "run .../study.ipynb in .../tmp"),
        (r"**/a/b**, 'x\n/a/b' </a/b.h>", r"**.../b**, 'x\n.../b' <.../b.h>"),
    ],
)
def test_what_is_taken_out(text, shared):
    assert redacted(text) == shared
    assert redacted(shared) == shared


@pytest.mark.parametrize(
    "text",
    [
        "-p tokens 4096 -p num_tokens 8 -p key_dim 64 -p eos_token_id 2 -p token 7 -p use_auth false",
        "add float16[8x64]; float16[64] key=float16 per_token=True (signed values)",
        "int token = blockIdx.x /n / 2; /* a/b */ unexpected token: x",
        "token = os.environ['HF_TOKEN']; login(token=read())",
        "hf_rms_norm hf_RMSNorm _Z8rms_normPK6__halfS1_PS_if GPU-4bd1aaf2-9569-38f4-4010-dbc365694f75",
        "<td>3 GB/s</td><br/></var> reports/runs/a ../b/c ~/d/e https://example.org:80/a/b (n+1)/2/3",
        "data:image/png;base64," + base64.b64encode(b"\xff\xd8\xff" * 30).decode(),
        "data:video/mp4;base64," + base64.encodebytes(b"\xff\xd8\xff" * 90).decode(),
        "data:image/jpeg;base64,\n" + base64.b64encode(b"\xff\xd8\xff" * 30).decode(),
        "Javascript('s.replace(/a/g, b)'); bytes /1024/1024",
    ],
)
def test_what_stays(text):
    assert redacted(text) == text


@pytest.mark.parametrize(
    ("parameters", "secret"),
    [
        ({"hub": [{"login": {"password": 123456}}]}, "123456"),
        ({"credentials": {"value": "open sesame"}}, "open sesame"),
        ({"wandb_key": "Hunter2hunter"}, "Hunter2hunter"),
        ({"note": "Zk3vQ9xLm2Pw7RtY5uBn"}, "Zk3vQ9xLm2Pw7RtY5uBn"),
        ({"note": "0123456789abcdef" * 2}, "0123456789abcdef" * 2),
        ({"mirror": "s3://me:hunter2@example.org/x"}, "hunter2"),
        ({"mirror": "https://example.org/x?a=1&token=hunter2"}, "hunter2"),
    ],
)
def test_a_parameters_secret_is_found_in_other_text(parameters, secret):
    with withholding(secrets_among(parameters)):
        assert redacted(f"refused {secret} twice") == "refused [redacted] twice"


@pytest.mark.parametrize(
    ("kind", "around"), [("text/html", "<SCRIPT defer>{}</SCRIPT>"), ("application/javascript", "{}")]
)
def test_a_script_keeps_its_code(kind, around, tmp_path):
    code = 's.replace(/a/g, "").split(/./g).test(/ab+c/i); t.token=e, fetch("/api/kernels"); '
    private = f'show("{tmp_path}/a.csv", "hunter22", {{password: "sesame"}})'
    shared = 'show(".../a.csv", "[redacted]", {password: "[redacted]"})'
    with withholding(["hunter22"]):
        assert redacted({kind: around.format(code + private)}) == {kind: around.format(code + shared)}


def test_a_secret_is_found_among_a_mappings_keys():
    with withholding(["hunter22", "data"]):
        assert redacted({"data": {"hunter22": 1}}) == {"data": {"[redacted]": 1}}


def test_ordinary_parameters_are_no_secrets():
    ordinary = {
        "tokens": "1024, 2048, 4096",
        "token": 4096,
        "key": "bfloat16[8x64]",
        "sort_key": "pct_of_copy",
        "eos_token": "</s>",
        "shapes": "4096x4096x16x16x8x2",
        "model": "meta-llama/Meta-Llama-3-8B-Instruct",
        "layer": "Qwen2ForSequenceClassification",
        "api_token": "",
    }
    assert not list(secrets_among(ordinary))
    assert redacted(ordinary) == ordinary


def test_a_saved_run_and_its_report_hold_neither(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "open_<sesame>")
    said = "OSError: open_<sesame> is refused by /srv/alice/hub.py"
    run = run_of(
        row(status="error", detail=said),
        row("/srv/alice/k.cu", params="api_key=sesame"),
        verdicts=[verdict(False, text=said)],
        command="python /srv/alice/go.py --token sesame",
        failed_notebooks={"auth": said},
    )
    run.report(run.save(tmp_path))
    run.save(tmp_path)  # which still takes the folder for its own
    Journal(tmp_path).append_rows(run.rows)
    for path in filter(Path.is_file, tmp_path.iterdir()):
        assert not [word for word in ("sesame", "alice") if word in path.read_text()], path.name
    assert lk.load(tmp_path).meta["failed_notebooks"] == {
        "auth": "OSError: [redacted] is refused by .../hub.py"
    }
    assert run.rows[0]["detail"] == said


@pytest.mark.parametrize("names", [("/a/b/k.cu", "/a/c/k.cu"), ("token=first", "token=second")])
def test_rows_that_differ_only_in_what_is_taken_out_stay_apart(tmp_path, names):
    journal = Journal(tmp_path)
    journal.append_rows([row(names[0], status="wrong"), row(names[1])])
    impls = [row["impl"] for row in lk.load(tmp_path).rows]
    journal.finish(read_folder(tmp_path))
    assert [(row["impl"], row["status"]) for row in lk.load(tmp_path).rows] == [
        *zip(impls, ["wrong", "ok"], strict=True)
    ]


def test_the_published_run_loses_nothing(tmp_path):
    run = lk.load(Path(__file__).parents[2] / "reports")
    saved = lk.load(run.save(tmp_path))
    assert (saved.rows, saved.meta, saved.verdicts, saved.ok) == (run.rows, run.meta, run.verdicts, True)
