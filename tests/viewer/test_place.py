"""The page keeps the user's place."""

import re
from dataclasses import replace

import pytest

from atoll.store.folder import RunFolder
from tests.support.viewing import add_step, expect, settled, show

pytestmark = pytest.mark.slow


def open_tab(page, name):
    page.locator(".tabs").get_by_role("link", name=name, exact=True).click()
    settled(page)


def press(button):
    """Unlike `click`, this does not scroll to the button first."""
    button.dispatch_event("click")
    settled(button.page)


def test_filters_and_ticks_are_kept_across_tabs_and_a_reload(page, url):
    show(page, url, "run=real&tab=episodes")
    page.locator("[name=outcome]").select_option("grader")
    open_tab(page, "Compare")
    page.get_by_label("more/scripted", exact=True).uncheck()
    expect(page).to_have_url(re.compile("with="))
    open_tab(page, "Overview")
    page.reload()
    open_tab(page, "Episodes")
    expect(page.locator("[name=outcome]")).to_have_value("grader")
    open_tab(page, "Compare")
    expect(page.get_by_label("real", exact=True)).to_be_checked()
    expect(page.get_by_label("more/scripted", exact=True)).not_to_be_checked()


def test_back_and_a_reload_show_the_chosen_row_and_what_is_new_shows_its_top(page, url, copy):
    with RunFolder.claim(copy("long")) as folder:
        notes = {f"note {number}": "this makes the transcript long" for number in range(30)}
        add_step(folder, [replace(episode, metadata=notes) for episode in folder.episodes()])
    page.set_viewport_size({"width": 1280, "height": 420})
    show(page, url, "run=copies/long&tab=episodes")
    rows, title = page.locator(".list .row"), page.locator(".transcript h2")
    expect(rows).to_have_count(50)
    rows.nth(40).click()
    settled(page)
    rows.nth(1).click()
    settled(page)
    expect(rows.nth(40)).not_to_be_in_viewport()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(rows.nth(40)).to_have_attribute("aria-current", "true")
        expect(rows.nth(40)).to_be_in_viewport()

    page.evaluate("scrollTo(0, 1e6)")
    expect(title).not_to_be_in_viewport()
    press(rows.nth(41))
    expect(title).to_be_in_viewport()
    press(page.get_by_role("button", name="Older"))
    expect(page.locator(".list")).to_contain_text("page 2")
    expect(rows.first).to_be_in_viewport()


def test_back_returns_to_the_chart_that_was_clicked(page, url):
    show(page, url, "run=real")
    chart = page.get_by_role("img", name="Gradient norm")
    chart.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    chart.click()
    expect(page.locator(".tabs")).to_be_in_viewport()
    page.go_back()
    expect(chart).to_be_in_viewport()
    assert page.evaluate("scrollY") == scrolled > 0


def test_open_children_stay_open_through_another_colouring_and_a_reload(page, url):
    show(page, url, "run=more/scripted&tab=episodes")
    page.locator(".child > details > summary").first.click()
    page.locator(".child .child > details > summary").first.click()
    answer = page.locator(".child .child [data-kind=model]")
    button = page.get_by_role("button", name="advantage", exact=True)
    button.click()
    expect(button).to_have_attribute("aria-pressed", "true")
    expect(button).to_be_focused()
    expect(answer).to_be_visible()
    page.reload()
    expect(answer).to_be_visible()


def test_on_a_phone_a_chosen_episode_comes_into_view(page, url):
    page.set_viewport_size({"width": 360, "height": 500})
    show(page, url, "run=real&tab=episodes")
    settled(page)
    expect(page.locator(".transcript h2")).not_to_be_in_viewport()
    press(page.locator(".list .row").nth(1))
    expect(page.locator(".transcript h2")).to_be_in_viewport()
