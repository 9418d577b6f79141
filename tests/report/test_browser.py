import shutil

import pytest

from offbeat.report.labels import write_manifest
from offbeat.report.report import write_report

MARKUP = "</pre></script><img src=x onerror=\"document.title='ran'\">"
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("No chromium on PATH. Install it to test the report in a browser.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


def open_cleanly(browser, file):
    page, noise = browser.new_page(), []
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", noise.append)
    page.on("request", lambda request: noise.append(request.url))
    page.goto(file.as_uri())
    assert [entry for entry in noise if not str(entry).startswith("data:")] == [file.as_uri()]
    assert page.locator("img").count() == 1
    assert page.locator("img").evaluate("image => image.naturalWidth") > 0
    return page


def test_completions_and_lessons_can_be_browsed_as_text(browser, make_run, tmp_path):
    shared = {"format_version": 1, "step": 0, "group": 0, "answer": MARKUP}
    shared["prompt"] = [{"role": "user", "content": MARKUP}]
    rollouts = [shared | {"completion": MARKUP, "reward": reward} for reward in (None, 0.25)]
    lesson = shared | dict.fromkeys(("right", "wrong", "lesson", "replay"), MARKUP)
    files = {
        "rollouts/000000.jsonl": rollouts,
        "rollouts/000002.jsonl": [shared | {"step": 2, "completion": "later", "reward": 1}],
        "lessons/000000.jsonl": [lesson | {"verdict": "failed_replay", "replay_correct": False}],
    }
    page = open_cleanly(browser, write_report([make_run("a", files=files)], tmp_path / "r.html")[0])
    completion = page.locator(".completion").first
    assert not completion.is_visible()
    page.locator(".step > summary").first.click()
    page.locator(".item > summary").first.click()
    assert completion.inner_text() == page.locator(".lesson").inner_text() == MARKUP
    assert all(text in page.inner_text("body") for text in ("reward 0.25", "reward none", "failed replay"))


def test_a_comparison_shows_its_labels_as_text(browser, make_run, tmp_path):
    make_run("a", algorithm="grpo")
    make_run("b", algorithm="dapo")
    write_manifest(tmp_path, {"a": {"algorithm": MARKUP + "\x1b"}})
    page = open_cleanly(browser, write_report([tmp_path], tmp_path / "r.html")[0])
    assert MARKUP in page.inner_text("#scores")
    assert "one seed cannot tell" in page.inner_text("body")
