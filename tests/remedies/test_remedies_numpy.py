"""The search, and the files that it reads and writes diffs for. NumPy runs it fastest."""

import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from patching import assert_cured, offered, run_guarded, script

from nanguard.diagnosis import limits
from nanguard.remedies import observed, search
from nanguard.remedies.source import Source
from nanguard.remedies.trial import Trial

LOG = "p = h * h * k\nloss = -np.log(p).mean()"

CURED = {
    "alias": ("loss = ln(h * h * k).mean()", 0, "ln(np.maximum(h * h * k, 1e-12))"),
    "power": ("loss = ((h * h + k) ** 0.5).mean()", -9, "np.maximum(h * h + k, 1e-12)"),
    "count": ("m = k > 0\nloss = ((h * m).sum(1) / m.sum(1)).mean()", 0, "(m.sum(1), 1)"),
    "no positives": (
        "n = (k[1] > 0).astype(float).sum()\nloss = (h * h).sum() / n",
        0,
        "np.maximum(n, 1.0)",
    ),
    "weights": ("loss = (h[1] * k[1]).sum() / k[1].sum()", 0, "np.maximum(k[1].sum(), 1e-8)"),
    "in place": ("u = h * k\nu /= np.abs(u).sum(1)[:, None]\nloss = u.mean()", 0, "1e-8"),
    "both logs": (
        "s = h * k\np = 1 / (1 + np.exp(-s))\nloss = -(np.log(p) + np.log(1 - p)).mean()",
        300,
        "-(-np.logaddexp(0, -s) + -np.logaddexp(0, s))",
    ),
    "own softmax": (
        "z = h * k\np = softmax(z)\nloss = -np.log(p[np.arange(6), 0] ).mean() - np.log(p).mean()",
        1e4,
        "z - np.logaddexp.reduce(z, axis=-1, keepdims=True)",
    ),
    "softmax": (
        "e = np.exp(h * k)\nloss = (e / e.sum(1, keepdims=True))[:, 0].mean()",
        1e4,
        "np.exp(h * k - np.max(h * k, axis=1, keepdims=True))",
    ),
    "logsumexp": ("loss = np.log(np.exp(h * k).sum(1)).mean()", 1e4, "logaddexp.reduce"),
    "cosine": ("loss = np.arccos(h / np.abs(h) * k).mean()", 1.000001, "-1 + 1e-6, 1 - 1e-6)"),
    "lines": (
        "loss = np.sqrt(\n    h * h  # é\n    + k\n).mean()",
        -9,
        "np.maximum(h * h  # é\n        + k, 1e-12)",
    ),
    "lambda": ("f = lambda u: np.log(u)\nloss = f(h * h * k).mean()", 0, "np.maximum(u, 1e-12)"),
    "half": (
        "u = (h * k).astype(np.float16)\nloss = np.sqrt((u**2).sum(1)).mean()",
        3000,
        "u.astype(np.float32)**2",
    ),
}
PRELUDE = """\
from numpy import log as ln
def softmax(z):
    e = np.exp(z - z.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)
"""


@pytest.mark.parametrize(("body", "trigger", "expected"), CURED.values(), ids=CURED)
def test_spellings(body, trigger, expected):
    assert_cured(script("numpy", body, trigger, imports=PRELUDE), expected)


UNPATCHED = {
    "NaN in the data": (LOG, "nan", "[1, 4]"),
    "a target of 0": ("loss = ((h - np.log(9 * k)) ** 2).mean()", 0, "[1, 4]"),
    "a quotient that stays huge": ("loss = ((h * h + 1) / k).mean()", 0, "[1, 4]"),
    "no cosine": ("loss = np.arccos(np.tanh(h) * k).mean()", 50, "[1, 4]"),
    "every row overflows": ("loss = np.exp((h * h + 1) * k).mean()", 1e4, ":"),
    "healthy rows would change": ("loss = np.log(h * h * k * 1e-33).mean()", 0, "[1, 4]"),
}


@pytest.mark.parametrize(("body", "trigger", "rows"), UNPATCHED.values(), ids=UNPATCHED)
def test_what_is_not_proved_is_not_offered(body, trigger, rows):
    diagnosis, _ = offered(script("numpy", body, trigger, rows=rows))
    assert diagnosis.line and diagnosis.patch is None


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feed": lambda text: text.replace("def model", "\f\ndef model").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "utf-8": str.encode,
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(save):
    text = script("numpy", LOG.replace("loss =", "größe = 'äß'; loss ="), 0)
    patch = assert_cured(save(text), "np.maximum(p, 1e-12)", "my train.py")
    cured = save(text.replace("log(p)", "log(np.maximum(p, 1e-12))"))
    assert Path("my train.py").read_bytes() == cured
    Path("copy.py").write_bytes(save(text))
    raw = patch.encode(errors="surrogateescape")
    subprocess.run(["patch", "-sf", "copy.py"], input=raw, check=True)
    assert Path("copy.py").read_bytes() == cured


def test_an_edit_of_a_last_line_with_no_newline_adds_the_import_that_it_needs(monkeypatch):
    Path("losses.py").write_text("from numpy import log\ndef nll(p): return -log(p).mean()")
    monkeypatch.syspath_prepend(".")
    Path("train.py").write_text(
        script("numpy", "loss = nll(h * h * k)", 0, imports="from losses import nll")
    )
    incidents, _ = run_guarded(Path("train.py").absolute())
    subprocess.run(["git", "apply"], input=incidents[0].diagnosis.patch.encode(), check=True)
    assert Path("losses.py").read_text() == (
        "from numpy import log\nimport numpy as np\n"
        "def nll(p): return -log(np.maximum(p, 1e-12)).mean()"
    )


def test_git_takes_it_in_a_folder_of_a_repository(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    (tmp_path / "sub" / "code").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "sub")
    assert_cured(script("numpy", LOG, 0), "np.maximum", "code/train.py")


def test_a_file_that_has_changed_since_it_was_run_gets_no_patch():
    edit = "import pathlib; me = pathlib.Path(__file__)\n"
    edit += "me.write_text(me.read_text().replace('h * h ' + '* k', 'h * k * h'))"
    Path("train.py").write_text(script("numpy", LOG, 0, imports=edit))
    incidents, _ = run_guarded(Path("train.py").absolute())
    assert incidents[0].diagnosis.patch is None


def test_each_origin_is_searched_once(monkeypatch):
    searches, run = [], search._Search.run
    monkeypatch.setattr(search._Search, "run", lambda *args: searches.append(1) or run(*args))
    Path("train.py").write_text(script("numpy", LOG, 0).replace("ks[1,", "ks[1:,"))
    first, second = (each.diagnosis.patch for each in run_guarded(Path("train.py").absolute())[0])
    assert first and first == second and len(searches) == 1


def test_a_search_that_runs_out_of_time_leaves_the_diagnosis(monkeypatch, messages):
    monkeypatch.setattr(
        Source, "edited", lambda *args: limits.current_limit().end("no time") or args[0]
    )
    diagnosis, _ = offered(script("numpy", LOG, 0))
    assert (diagnosis.cause, diagnosis.patch) == ("singularity", None)
    assert "the search for a patch was given up: no time" in messages()[0]


def test_only_the_thread_of_a_trial_runs_the_edited_text():
    text = "total = 0\ndef make(n):\n    def f():\n        global total\n        return n + 1\n"
    Path("lib.py").write_text(text + "    return f\ng = lambda: 1\n")
    names = {}
    exec(compile(Path("lib.py").read_text(), "lib.py", "exec"), names)
    made, seen = names["make"](10), []
    code = made.__code__

    def call():
        seen.append((made(), names["make"](20)(), names["g"]()))

    source = Source.read("lib.py")
    ones = [each for each in source.addresses if getattr(each, "value", None) == 1]
    with Trial(source.edited([(each, "2") for each in ones], {}), []).in_functions():
        call()
        other = threading.Thread(target=call)
        other.start()
        other.join()
    call()
    assert seen == [(12, 22, 2), (11, 21, 1), (11, 21, 1)]
    assert made.__code__ is code


def test_only_a_sample_of_each_row_leaves_a_device(monkeypatch):
    copied = []
    monkeypatch.setattr(observed, "to_numpy", lambda x: copied.append(x.shape) or np.asarray(x))
    array = np.ones((8, 300, 500), np.float32).view(
        type("Remote", (np.ndarray,), {"device": "gpu"})
    )
    array[3, 1, 1] = np.nan
    held = observed.Observed()
    held.add(array)
    assert copied == [(8, 38, 32)] and held.shape == array.shape and not held.finite
