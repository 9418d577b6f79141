import shutil

import pytest
from seeing_support import evaluated

from offbeat.report.labels import write_manifest
from offbeat.report.report import write_report, write_run_report
from offbeat.runs import Run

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


def test_an_episode_is_shown_turn_by_turn_with_the_models_tokens_marked(browser, make_run, tmp_path):
    call = {"type": "function", "function": {"name": MARKUP, "arguments": {"a": 3}}}
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": MARKUP, "tool_calls": [call]},
        {"role": "tool", "name": MARKUP, "content": "\n" + MARKUP},
        {"role": MARKUP, "content": "Go on."},
        {"role": "assistant", "content": MARKUP},
    ]
    spans = [["\n" + MARKUP, True], ["</mark><|im_end|>\n", False], ["6", True]]
    row = {"group": 0, "prompt": messages, "completion": MARKUP, "reward": 1, "messages": messages}
    row |= {"turns": 2, "stop_reason": MARKUP, "error": MARKUP, "spans": spans, "other_rows": [{}]}
    run = make_run("a", files={"rollouts/000000.jsonl": [row]})
    page = open_cleanly(browser, write_report([run], tmp_path / "r.html")[0])
    own = [MARKUP, MARKUP + '({"a": 3})', MARKUP]
    assert page.locator(".model").all_text_contents() == own  # and none of the prompt's
    assert page.locator(".episode .turns pre").all_text_contents() == [
        *own[:2],
        "\n" + MARKUP,
        "Go on.",
        MARKUP,
    ]
    labels = page.locator(".episode .turns span").all_text_contents()
    assert (labels[:2], labels[-1]) == (["turn 1 · thinking", "turn 1 · call"], "turn 2")
    page.get_by_text("the first of 2 rows").click()
    assert page.locator(".tokens").inner_text() == "".join(text for text, _ in spans)
    assert page.locator(".tokens mark").all_text_contents() == [text for text, own in spans if own]


def test_evaluations_show_what_flipped_and_why_and_can_be_searched(browser, make_run):
    page = open_cleanly(browser, write_run_report(Run(evaluated(make_run, MARKUP))))

    def found(**asked):
        for name, value in asked.items():
            field = page.locator(f"#filters [name={name}]")
            field.select_option(value) if name in ("verdict", "stop", "step") else field.fill(value)
        return page.locator(".completion:visible").all_inner_texts()

    kinds = [" ".join(text.split()) for text in page.locator(".kind > summary").all_text_contents()]
    assert kinds == [
        "Became wrong 1 problem",
        "Became right 2 problems",
        "Still wrong 1 problem",
    ]
    assert found() == ["said 0 at 0", "said 0 at 2", "said 0 at 3", "trained at 2"]
    item = page.locator(".item").first
    assert item.locator(".gold").inner_text() == "SELECT 0"
    assert item.locator(".cell pre").all_inner_texts() == ["easy", MARKUP]
    assert item.locator(".explanation pre").first.inner_text() == "it gives 3 rows"
    rows = [row.split("\t") for row in page.locator(".breakdown").first.locator("tr").all_inner_texts()]
    assert ["it gives … rows", "3", "2", "3"] in rows and ["hard", "0% of 2", "50% of 2", "0% of 2"] in rows

    assert found(search="QUESTION 2") == ["said 2 at 0", "said 2 at 2", "said 2 at 3"]
    assert found(verdict="right") == found(verdict="", least="0.5") == ["said 2 at 2"]
    assert found(least="", most="0", step="3") == ["said 2 at 3"]
    assert found(search="", most="", step="", stop="max_tokens") == [f"said 3 at {n}" for n in (0, 2, 3)]
    assert found(stop="", search="the tables") == [] and "0 of the 14" in page.inner_text("output")
    assert len(found(search=MARKUP)) == 14 and page.title() != "ran"


def test_a_comparison_shows_its_labels_as_text(browser, make_run, tmp_path):
    make_run("a", algorithm="grpo")
    make_run("b", algorithm="dapo")
    write_manifest(tmp_path, {"a": {"algorithm": MARKUP + "\x1b"}})
    page = open_cleanly(browser, write_report([tmp_path], tmp_path / "r.html")[0])
    assert MARKUP in page.inner_text("#scores")
    assert "one seed cannot tell" in page.inner_text("body")
