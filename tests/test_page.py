"""The chat page, in a real browser."""

import shutil

import pytest
from families import thought_in
from playwright.sync_api import expect, sync_playwright
from stage import staged

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>😀 and a sentence that is long enough to copy</b>"


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".assistant").last


@pytest.mark.parametrize("headers", [{}, {"Via": "1.1 proxy"}], ids=["local", "paced"])
def test_a_chat_streams_in_colours_and_text_stays_text(stage, browser, headers):
    page, fetched = browser.new_page(extra_http_headers=headers), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(stage.url)
    expect(send(page, "Hello.").get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("key")
    stage.actor.answers = [thought_in("hermes", "Let me see.") + f"You said: {MARKUP}", "Yes."]
    answer = send(page, MARKUP)
    assert answer.locator(".content").text_content() == f"You said: {MARKUP}"
    copied = "".join(answer.locator(".content :is(.context, .history)").all_text_contents())
    assert len(copied) > len(MARKUP) / 2  # each pass ends in a token of the model's own, wherever the clock puts it
    expect(answer.locator("footer")).to_contain_text("tokens/s")
    expect(answer.get_by_text("Let me see.")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.locator(".reasoning")).to_be_visible()
    send(page, "Really?")
    assert "You said: <img" in stage.prompt and "Hello." not in stage.prompt
    assert (page.title(), page.locator("main :is(img, b)").count()) == ("echodraft", 0)
    assert all(url.startswith(stage.url) for url in fetched)
