"""The web UI in headless Chromium, against a real daemon."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from memoryd.server.ui.login_links import create_login_link
from tests.helpers.processes import TOKEN

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
SPACE = f"a/b?c#d\n{MARKUP}" + "w" * 80
VIEWS = ("Overview", "Facts", "Lore", "Story", "Prompt", "Activity", "Forget", "Connect", "API")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.fail("These tests need `chromium` on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon()
    daemon.post("/v1/messages", space=SPACE, messages=[{"role": "user", "content": "I live in Oslo."}])
    daemon.post("/v1/facts", space=SPACE, text=MARKUP + "w" * 150)
    daemon.post("/v1/lore", space=SPACE, title=MARKUP, text=MARKUP, keys=["k" * 150])
    daemon.post("/v1/compact")
    return daemon


@pytest.fixture
def page(browser, daemon):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(create_login_link(daemon.url, TOKEN))
        yield page


def get_facts_by_text(daemon):
    return {fact["text"]: fact for fact in daemon.get("/v1/facts", space=SPACE)["facts"]}


def test_views_fit_mobile_and_desktop_widths_and_load_only_local_resources(page, daemon):
    console_messages, requested_urls, background_colors = [], [], set()
    page.on("console", lambda message: console_messages.append(message.text))
    page.on("request", lambda request: requested_urls.append(request.url))
    for width, scheme in ((320, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        for view in VIEWS:
            page.locator("header, footer").get_by_role("link", name=view, exact=True).click()
            page.wait_for_load_state()
            assert page.evaluate("document.documentElement.scrollWidth") <= width, view
            assert page.title() != "ran"
            assert not page.locator("script, main img").count()
        background_colors.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(background_colors) == 2
    assert not console_messages
    assert all(url.startswith(f"{daemon.url}/ui") for url in requested_urls)
    assert page.evaluate("document.cookie") == ""


def test_facts_can_be_added_edited_pinned_and_forgotten_by_keyboard(page, daemon):
    def activate_control(label):
        """Press Tab until the control with `label` has focus, then press Enter."""
        page.wait_for_load_state()
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent.trim()") == label:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reached {label!r}.")

    def navigate_to(label):
        with page.expect_navigation():
            activate_control(label)

    navigate_to("Facts")
    activate_control("Add a fact")
    page.keyboard.press("Tab")
    with page.expect_navigation():
        page.keyboard.type("I like tea.\n")
    navigate_to("Edit")
    expect(page.get_by_label("Text")).to_be_focused()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("I like coffee.")
    navigate_to("Save")
    navigate_to("Pin")
    assert get_facts_by_text(daemon)["I like coffee."]["pinned"]
    navigate_to("Forget")
    expect(page.locator("main")).to_contain_text("I like coffee.")
    navigate_to("Forget for good")
    assert "I like coffee." not in get_facts_by_text(daemon)


def test_search_preserves_space_and_login(page):
    page.get_by_role("link", name="Facts", exact=True).click()
    page.get_by_role("searchbox").fill("onerror")
    page.keyboard.press("Enter")
    expect(page.locator("h2.count")).to_have_text("1 fact")


def test_cross_origin_form_post_is_rejected(page, daemon, tmp_path):
    form = f'<form method="post" action="{daemon.url}/ui/facts"><input name="text" value="Planted."><button>'
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.html").write_text(form)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_origin_server:
        threading.Thread(target=other_origin_server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other_origin_server.server_port}")
        with page.expect_navigation() as navigation:
            page.get_by_role("button").click()
        other_origin_server.shutdown()
    assert navigation.value.status == 403
    assert "Planted." not in get_facts_by_text(daemon)
