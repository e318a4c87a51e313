"""Every tab can be read: its text has WCAG AA's contrast in both themes, and it fits a phone."""

import re
from collections import Counter

import pytest

from atoll.viewer.page import STATIC
from tests.support.viewing import expect, illegible, settled, show


@pytest.mark.slow
@pytest.mark.parametrize("run", ["real", "more/scripted"])
def test_every_tab_can_be_read(page, url, run):
    show(page, url, f"run={run}")
    settled(page)
    tabs = page.locator(".tabs a").evaluate_all("links => links.map(link => link.hash)")
    assert len(tabs) >= 6
    for tab in [*tabs, *(f"{tab}&colour=advantage&by=group&text=e" for tab in tabs if tab.endswith("=episodes"))]:
        page.goto(f"{url}{tab}")
        settled(page)
        while (closed := page.locator("details:not([open]) > summary:visible")).count():
            closed.first.click()
        assert illegible(page) == [], tab


@pytest.mark.slow
def test_a_label_of_any_kind_can_be_read_on_any_ground(page, url):
    kinds = {kind for file in STATIC.glob("*.css") for kind in re.findall(r'data-kind="(\w+)"', file.read_text())}
    show(page, url, "run=real")
    settled(page)
    page.evaluate(
        """kinds => fill(body, ["div", ".card", ".block"].map(ground =>
            h(ground, kinds.map(kind => h("p", badge(kind))), problem("a problem"), linked("#", "a link"))))""",
        [*kinds, "any_other"],
    )
    assert illegible(page) == []


@pytest.mark.slow
def test_pale_text_and_a_wide_box_are_noticed(page, url):
    show(page, url, "run=real")
    settled(page)
    page.evaluate("""body.append(h("p", {style: {color: "#888", width: "500px"}}, "pale"))""")
    faults = "\n".join(illegible(page))
    assert re.search(r"light.*contrast 3\.\d+: p", faults) and re.search("360 wide: too wide: p", faults)


@pytest.mark.slow
@pytest.mark.parametrize("width", [360, 1280])
def test_a_chart_stays_still_under_the_pointer(page, url, width):
    page.set_viewport_size({"width": width, "height": 720})
    show(page, url, "run=real")
    plot = page.get_by_role("img", name="Training reward")
    plot.scroll_into_view_if_needed()
    boxes = "charts => charts.map(chart => JSON.stringify(chart.getBoundingClientRect()))"
    before = page.locator("figure, figure svg").evaluate_all(boxes)
    plot.hover()
    expect(page.locator(".pointed .tip")).to_contain_text(re.compile("step 2.*all: .*letters: "))
    assert page.locator("figure, figure svg").evaluate_all(boxes) == before


def test_no_two_scripts_define_the_same_name():
    """They are joined into one, in which a second function would silently replace the first."""
    pattern = re.compile(r"^(?:async )?(?:function\*?|const|let) (\w+)", re.MULTILINE)
    names = Counter(name for file in STATIC.glob("*.js") for name in pattern.findall(file.read_text()))
    assert names["pane"] == 1 and [name for name, count in names.items() if count > 1] == []
