import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from steadyloader._cli.analysis.causes import kind_of
from steadyloader._log.schema import CAUSES, IncidentRecord
from tests.log.logbook import FIXTURE, MIB, Logbook, process, run
from tests.log.test_damaged_logs import hostile_log


class Page(HTMLParser):
    def __init__(self, log, folder):
        super().__init__()
        self.tags, self.text, self.plots = set(), "", {}
        path = folder / "report.html"
        assert run("report", log, "--html", path).status == 0
        self.size = path.stat().st_size
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src") or dict(attributes).get("href"):
            svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
            title = dict(attributes)["alt"].removesuffix(" over the run")
            self.plots[title] = " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_the_diagnosis_the_stacks_and_its_own_plots(tmp_path):
    page = Page(FIXTURE, tmp_path)
    assert "2 hangs at train.py:18 in fetch_embeddings." in page.text
    assert 'File "/home/user/project/train.py", line 27 in add_features' in page.text
    assert "hang crash failure leak slow" in page.plots["Incidents"]
    assert "40 s 0 10 20 30" in page.plots["Throughput"]
    assert "40 s 0 100 200 300" in page.plots["Trainer memory"]
    assert "40 s 0 50 100" in page.plots["Worker memory"]


def test_text_from_the_log_stays_text_in_the_page(tmp_path):
    page = Page(hostile_log().save(tmp_path), tmp_path)
    assert "script" not in page.tags
    assert r"$\frac$ <script>&\nforged" in page.text
    assert "\x1b" not in page.text
    assert not any("frac" in text for text in page.plots.values())


def test_the_pages_size_does_not_grow_with_the_log(tmp_path):
    log = Logbook()
    for n in range(3000):
        workers = [
            process("worker", n * 7919 % 997 * MIB, worker=n % 40, pid=n + 9, batches=1),
            process("trainer", n * 7919 % 991 * MIB),
        ]
        log.sample(n * 7919 % 97, processes=workers)
        log.incident("hang", where=f"a.py:{n} in f", detail="x" * 900, stacks="y\n" * 200)
    page = Page(log.save(tmp_path), tmp_path)
    assert page.size < 400_000
    assert "2,900 more" in page.text


def test_a_log_without_samples_still_makes_a_page(tmp_path):
    page = Page(Logbook().save(tmp_path), tmp_path)
    assert page.plots == {}
    assert "The run was killed." in page.text


@pytest.mark.parametrize("cause", CAUSES)
def test_every_cause_is_plotted(tmp_path, cause):
    page = Page(Logbook().incident(cause).save(tmp_path), tmp_path)
    assert page.plots["Incidents"].endswith(kind_of(IncidentRecord(cause=cause)).value)


def test_the_page_never_overwrites_a_log(tmp_path):
    path = Logbook().save(tmp_path)
    before = path.read_text()
    output = run("report", FIXTURE, "--html", path)
    assert (output.status, path.read_text()) == (1, before)
    assert "looks like a log" in output.err


def test_a_page_that_cannot_be_written_is_one_line(tmp_path):
    path = tmp_path / "none" / "report.html"
    output = run("report", Logbook().save(tmp_path), "--html", path)
    assert (output.status, output.err) == (1, f"steadyloader: {path}: No such file or directory\n")
