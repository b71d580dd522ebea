import argparse
import json
import re
import sys
from html.parser import HTMLParser

import pytest

from nanguard.cli import report as command
from nanguard.core.incident import Diagnosis, Incident, TensorCounts, to_record
from nanguard.reporting.history import History
from nanguard.reporting.log import append_incident
from nanguard.reporting.report.jobs import group_into_jobs
from nanguard.reporting.report.reading import Folder

RUN = "20260101T120000-10-0"
LOG = Diagnosis(cause="domain", op="log", file="train.py", line=7, source="y = log(x)", fix="clamp")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.text = html, [], ""
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += f"{data} "

    def all(self, name):
        return [attributes for each, attributes in self.tags if each == name]


def incident(step, **fields):
    usual = {"framework": "torch", "kind": "nonfinite", "action": "skip", "run": RUN}
    return Incident(step=step, **usual | fields)


def record_history(folder, losses, run=RUN, rank=0):
    history = History(folder, run, rank, "torch")
    for step, loss in enumerate(losses):
        history.add(step, loss, 1.0)
    history.flush()


def execute(folder):
    return command.execute(argparse.Namespace(folder=folder))


def page_of(folder):
    assert execute(folder) == 0
    return Page((folder / "report.html").read_text(encoding="utf-8"))


def test_incidents_are_grouped_by_origin_and_marked(tmp_path):
    record_history(tmp_path, [1.0] * 100)
    for step, rows in ((10, [4]), (50, [2, 5])):
        diagnosis = Diagnosis(**vars(LOG) | {"rows": rows, "batch_size": 6})
        append_incident(tmp_path, 0, incident(step, diagnosis=diagnosis, growth={"fc": [1, 1, 40]}))
    append_incident(tmp_path, 0, incident(99, action="raise"))
    page = page_of(tmp_path)
    assert [card["id"] for card in page.all("article")] == ["run0-1", "run0-2"]
    marks = [link["href"] for link in page.all("a") if "class" in link]
    assert marks == ["#run0-1", "#run0-1", "#run0-2"] * 2
    for words in ("Stopped at step 99", "train.py:7", "y = log(x)", "clamp", "2, 5 (of 6)"):
        assert words in page.text
    assert "fc \N{MULTIPLICATION SIGN}40" in page.text


def test_users_text_stays_text_and_nothing_is_loaded(tmp_path):
    evil = "</style></title>\"'><script src=x>\x1b\udc80"
    diagnosis = Diagnosis(**dict.fromkeys(("cause", "op", "file", "source", "fix", "module"), evil))
    texts = dict.fromkeys(("framework", "kind", "action", "batch", "run"), evil)
    fields = {"tensors": [TensorCounts(name=evil, nan=1)], "growth": {evil: [1, 2]}}
    append_incident(tmp_path / "<img>", 0, incident(1, diagnosis=diagnosis, **texts, **fields))
    page = page_of(tmp_path / "<img>")
    assert not page.all("script") + page.all("img") + page.all("link")
    assert all(link["href"].startswith("#") for link in page.all("a"))
    assert "<script src=x>" in page.text
    assert not re.search(r"url\(|@import", page.html)


def test_ranks_are_merged_and_runs_are_kept_apart(tmp_path):
    for minute in ("00", "01"):
        for rank in (0, 1, 2):
            run = f"20260101T12{minute}0{rank}-{rank + 10}-0"
            diagnosis = LOG if rank == 1 else None
            append_incident(tmp_path, rank, incident(5, rank=1, run=run, diagnosis=diagnosis))
            record_history(tmp_path, [1.0] * 9, run, rank)
    jobs = group_into_jobs(Folder(tmp_path).recordings)
    assert [{each.run[11:13] for each in job.recordings} for job in jobs] == [{"01"}, {"00"}]
    assert [[(i.rank, i.diagnosis) for i in job.incidents] for job in jobs] == [[(1, LOG)]] * 2
    assert page_of(tmp_path).text.count("3 ranks") == 4


def test_two_optimizers_of_one_process_are_two_runs(tmp_path):
    for rank, second in ((0, 0), (1, 1)):
        for number in (0, 1):
            record_history(
                tmp_path, [1.0], f"20260101T12000{second + number}-{rank}-{number}", rank
            )
    jobs = group_into_jobs(Folder(tmp_path).recordings)
    assert [{each.run[-1] for each in job.recordings} for job in jobs] == [{"1"}, {"0"}]


def test_a_million_steps_make_a_small_page(tmp_path):
    history = History(tmp_path, RUN, 0, "torch")
    for step in range(0, 1_000_000, 20):
        history.add(step, 1 / (step + 1), 1.0)
    history.flush()
    lines = [json.dumps(to_record(incident(s, diagnosis=LOG))) for s in range(0, 1_000_000, 200)]
    (tmp_path / "incidents.jsonl").write_text("\n".join(lines))
    page = page_of(tmp_path)
    assert "5,000 incidents" in page.text
    assert len(page.html) < 400_000


def test_a_final_explosion_does_not_flatten_the_chart(tmp_path):
    record_history(tmp_path, [1 / step for step in range(1, 100)] + [1e30])
    page = page_of(tmp_path)
    heights = [float(pair.split(",")[1]) for pair in page.all("polyline")[0]["points"].split()]
    assert heights[-2] - heights[0] > 50
    assert "off the top: 1e+30" in page.text


HUGE = sys.float_info.max


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "losses",
    [
        [0.0],
        [None, None],
        [-3.0, -3.0],
        [0.0, 5e-324, HUGE],
        [-HUGE, HUGE],
        [1.0, 1 + 1e-15],
        [5e-324],
    ],
)
def test_any_finite_history_is_drawn_inside_the_chart(losses, tmp_path):
    record_history(tmp_path, losses)
    page = page_of(tmp_path)
    points = [pair.split(",") for line in page.all("polyline") for pair in line["points"].split()]
    assert points
    assert all(0 <= float(x) <= 520 and 0 <= float(y) <= 210 for x, y in points)


def test_a_log_with_only_the_documented_fields(tmp_path):
    line = '{"version": 1, "step": 2, "framework": "jax", "kind": "overflow", "action": "skip"}\r\n'
    (tmp_path / "incidents.jsonl").write_bytes((line * 2).encode("utf-16"))
    assert "2 incidents" in page_of(tmp_path).text


@pytest.mark.parametrize("damage", ['{"version": 1, "ste', "[]", '{"version": 1}', "\0\0\0"])
def test_damage_is_noted_and_the_rest_is_shown(damage, tmp_path):
    append_incident(tmp_path, 0, incident(1, diagnosis=LOG))
    record_history(tmp_path, [1.0])
    with (tmp_path / "incidents.jsonl").open("a") as log:
        log.write(damage)
    (tmp_path / "history" / "other.json").write_text(damage)
    text = page_of(tmp_path).text
    assert all(words in text for words in ("line 2 of incidents.jsonl", "other.json", "y = log(x)"))


@pytest.mark.parametrize("name", ["incidents.jsonl", "history/run.json"])
def test_a_newer_version_gets_a_clear_message(name, tmp_path, capsys):
    (tmp_path / "history").mkdir()
    (tmp_path / name).write_text('{"version": 2}\n')
    assert execute(tmp_path) == 2
    assert re.search(f"{name}.*version 2.*Upgrade", capsys.readouterr().err)


def test_a_folder_without_a_run(tmp_path, capsys):
    assert execute(tmp_path) == execute(tmp_path / "absent") == 2
    assert re.search("no incident log.*\n.*no such folder", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())
