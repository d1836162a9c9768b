"""The chat page, in a real browser."""

import shutil

import httpx
import pytest
from families import thought_in
from playwright.sync_api import expect, sync_playwright
from stage import staged

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>😀 and a sentence that is long enough to copy</b>"
MARKDOWN = """**Bold** [safe](https://example.org) [unsafe](javascript:alert(1)) ![image](https://example.org/a.png)

| a | b |
|--:|---|
| 1 | 2 |

```python
print("<i>")
```"""


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(stage, browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.goto(stage.url)
    give_key(page)
    yield page
    context.close()
    assert not errors


def give_key(page):
    page.get_by_label("API key").fill("key")
    page.get_by_label("API key").blur()
    expect(page.locator("#model")).to_have_text("scripted")


def finished(page):
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".assistant").last


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return finished(page)


@pytest.mark.parametrize("headers", [{}, {"Via": "1.1 proxy"}], ids=["local", "paced"])
def test_a_chat_streams_in_colours_and_text_stays_text(stage, browser, headers):
    page, fetched = browser.new_page(extra_http_headers=headers), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(stage.url)
    expect(send(page, "Hello.").get_by_role("alert")).to_contain_text("API key")
    give_key(page)
    stage.actor.answers = [thought_in("hermes", "Let me see.") + f"You said: {MARKUP}", "Yes."]
    answer = send(page, MARKUP)
    expect(answer.locator(".markdown")).to_have_text(f"You said: {MARKUP}")
    expect(answer.locator(".content")).to_be_hidden()
    page.get_by_label("Colour the drafts").check()
    expect(answer.locator(".content")).to_be_visible()
    expect(answer.locator(".markdown")).to_be_hidden()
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


def test_markdown_is_rendered_and_copied_and_loads_nothing(stage, page):
    stage.actor.answers = [MARKDOWN]
    answer = send(page, "Show me.")
    expect(answer.locator("strong")).to_have_text("Bold")
    expect(answer.locator("td[align=right]")).to_have_text("1")
    links = answer.locator("a").evaluate_all("links => links.map((link) => link.protocol + link.rel)")
    assert links == ["https:noreferrer"] * 2 and answer.locator("img, i").count() == 0
    for button, text in ((answer.get_by_label("Copy the code"), 'print("<i>")\n'), (answer.locator(".copy"), MARKDOWN)):
        button.click()
        expect(button).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_a_retry_replaces_the_answer_and_the_chat_outlasts_a_reload(stage, page):
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be terse.")
    stage.actor.answers = ["*First*."]
    send(page, "Count.")
    stage.actor.answers = ["*Second*."]
    page.get_by_role("button", name="Retry").click()
    expect(finished(page).locator("em")).to_have_text("Second")
    assert "Be terse." in stage.prompt and "First" not in stage.prompt
    page.reload()
    expect(page.locator(".assistant em")).to_have_text(["Second"])
    assert page.get_by_label("API key").input_value() == ""
    give_key(page)
    stage.actor.answers = ["Two.", "Three."]
    send(page, "Again.")
    assert all(text in stage.prompt for text in ("Be terse.", "Count.", "*Second*.", "Again."))
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#model")).to_have_text("needs a key")
    assert page.locator("article").count() == 0


def test_reasoning_is_open_until_the_answer_begins(stage, page):
    stage.actor.answers = [thought_in("hermes", "Let me see.")]
    expect(send(page, "Think.").get_by_text("Let me see.")).to_be_visible()


def test_the_switch_for_thinking_starts_where_the_server_does_and_is_sent(stage, page):
    def prompt(route):
        route.fulfill(json={"prompt": "thinks" if route.request.post_data_json["enable_thinking"] is not False else ""})

    expect(page.get_by_label("Think")).to_be_hidden()
    page.route("**/apply-template", prompt)
    page.reload()
    give_key(page)
    expect(page.get_by_label("Think")).to_be_checked()
    page.get_by_label("Think").uncheck()
    stage.actor.answers = ["Yes."]
    with page.expect_request("**/chat/completions") as sent:
        send(page, "Quick.")
    assert sent.value.post_data_json["enable_thinking"] is False


def test_rendering_needs_the_key(stage):
    assert httpx.post(f"{stage.url}/markdown", json={"text": "a"}, trust_env=False).status_code == 401
