"""The `scanfold` command."""

import json
import subprocess
import sys

import pytest

from scanfold.cli import main

SPEC = """
import scanfold as sf

print("loaded")

@sf.operator(identity=(-sf.inf, 0))
def online(left, right):  # m is the greatest, à la Milakov
    (m1, d1), (m2, d2) = left, right
    m = sf.maximum(m1, m2)
    return m, d1 * sf.exp(m1 - m) + d2 * sf.exp(m2 - m)

@sf.recurrence
def decay(h, x):
    return 0.25 * h + x

@sf.kernel("... n -> ... n")
def softmax(x):
    m, d = online.reduce((x, 1), over="n")
    return sf.exp(x - m) / d

if __name__ == "__main__":
    raise SystemExit("this is not a script run")
"""
WRONG = '\nmeans = {"half": sf.operator(lambda left, right: (left + right) / 2)}\n'


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANFOLD_RECORDS_DIR", str(tmp_path / "records"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "my specs" / "spec: 1.py"
    path.parent.mkdir()
    path.write_text(SPEC, encoding="utf-8")
    return path


@pytest.fixture
def run(capsys):
    def run(*words):
        status, printed = main([*map(str, words), "--json"]), capsys.readouterr()
        return status, json.loads(printed.out)

    return run


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-Ximporttime", "-m", "scanfold", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "explain" in done.stdout
    assert not {"numpy", "rich", "sympy", "torch", "tvm"} & set(done.stderr.split())


def test_check_proves_operators_and_recurrences(run, spec):
    spec.write_text(SPEC, encoding="utf-8-sig", newline="\r\n")
    status, found = run("check", spec)
    assert status == 0
    assert {entry["name"]: entry["status"] for entry in found["operators"]} == {"online": "proved", "decay": "proved"}


def test_check_exits_1_with_a_counterexample(run, spec, capsys):
    spec.write_text(SPEC + WRONG, encoding="utf-8")
    assert main(["check", str(spec)]) == 1
    assert "2 of 3 proved. Not proved: means['half']" in (printed := capsys.readouterr().out)
    assert "a . (b . c) =" in printed
    assert run("check", f"{spec}:online")[0] == 0


def test_check_finds_an_operator_that_only_a_kernel_holds(run, spec):
    hidden = '\nmean = sf.kernel("n -> ()")(lambda x: sf.operator(lambda a, b: (a + b) / 2).reduce(x, over="n"))\n'
    spec.write_text(SPEC + hidden, encoding="utf-8")
    status, found = run("check", spec)
    assert status == 1 and [entry["status"] for entry in found["operators"]] == ["proved", "proved", "refuted"]
    status, found = run("check", f"{spec}:softmax")
    assert status == 0 and [entry["name"] for entry in found["operators"]] == ["online"]


def test_check_does_not_blame_a_kernel_for_data_that_it_is_not_meant_for(run, spec):
    operator = 'horner = sf.operator(identity=(1, 0), fields="uint8")(lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1]))'
    kernel = 'hashes = sf.kernel("t -> t")(lambda x: horner.scan((sf.cast(31, "uint8"), x), over="t")[1])'
    spec.write_text(f"{SPEC}\n{operator}\n{kernel}\n", encoding="utf-8")
    assert run("check", spec)[0] == 0


def test_check_takes_a_package(run):
    status, found = run("check", "scanfold.ops")
    assert status == 0 and len(found["operators"]) >= 4


def test_explain_takes_options_that_the_shell_has_split(run, spec):
    status, found = run("explain", "--shape", "rows=4096,", "n", "=", "1000", "--dtype", "bf16", spec, "--target=sm_90")
    assert (status, found["kernel"], found["least_bytes"]) == (0, "softmax", 2 * 2 * 4096 * 1000)


def test_explain_takes_a_ready_made_operation_and_its_backward(run):
    assert run("explain", "scanfold.ops:softmax", "--shape", "x=8x64", "--backward")[1]["kernel"] == "softmax_backward"


def test_tune_stores_what_emit_then_uses(run, spec, tmp_path):
    call = f"{spec}:softmax", "--shape", "rows=64,n=200", "--target", "sm_90"
    status, tuned = run("tune", *call, "--budget", "0.001", "--plot", tmp_path / "new" / "trials.png")
    assert (status, tuned["measured"], tuned["seconds"]) == (0, False, None)
    assert (tmp_path / "new" / "trials.png").read_bytes().startswith(b"\x89PNG")
    status, emitted = run("emit", *call, "-o", tmp_path / "out", "--backward")
    assert (status, emitted["schedule"]) == (0, tuned["best"])
    assert {"softmax.cu", "softmax.h", "softmax_backward.cu"} <= {path.name for path in (tmp_path / "out").iterdir()}
    assert "ranked by the cost model" in (tmp_path / "out" / "softmax.h").read_text()
    given = tuned["trials"][-1]["schedule"]
    assert run("emit", *call, "-o", tmp_path / "out", "--schedule", given)[1]["schedule"] == given


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (SPEC, ["explain", "{}:softmx"], "with one of: softmax"),
        (SPEC, ["explain", "{}x:softmax"], "there is no file or module"),
        (SPEC, ["explain", "no.such.module:softmax"], "there is no file or module"),
        (SPEC, ["explain", "{}"], "needs a size for n"),
        (SPEC, ["explain", "{}", "--shape=n=8", "--target=h100"], "unknown target"),
        (SPEC, ["explain", "{}", "--shape=n=8", "--schedule=fast"], "cannot read the schedule"),
        (SPEC, ["tune", "{}", "--shape=n=8", "--plot=trials"], "End its name in .png"),
        (SPEC, ["emit", "{}", "--shape=n=8", "--target=cpu", "-o", "{}.out"], "sm_90"),
        (
            SPEC.replace("def softmax(x):", "def softmax(x)"),
            ["check", "{}"],
            "not valid Python: expected ':' (spec: 1.py:17)",
        ),
        (
            SPEC.replace("import scanfold as sf", ""),
            ["check", "{}"],
            "NameError: name 'sf' is not defined (spec: 1.py:6)",
        ),
        (SPEC.replace('== "__main__"', ""), ["check", "{}"], "exits while it is loaded"),
        ("", ["check", "{}"], "has no operator, recurrence or kernel"),
        (SPEC.encode("utf-16"), ["check", "{}"], "Save it as UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_gets_a_message_and_no_traceback(run, spec, text, words, message):
    spec.write_bytes(text if isinstance(text, bytes) else text.encode())
    status, found = run(*(word.format(spec) for word in words))
    assert status == 1 and message in found["message"]
