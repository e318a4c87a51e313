"""What the browser decides without Chromium."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from atoll.core.errors import UserError
from atoll.envs.actions import parse_action
from atoll.envs.base import Context
from atoll.envs.browser.actions import Screen, key_combination, text_to_type
from atoll.envs.browser.sites import LOCAL, FolderSite, Site
from atoll.recipes.shop.browser import BrowserWithShopSettings

SCREEN = Screen(800, 600, scaled=True)


@pytest.mark.parametrize(
    "reply", ["click[250, 500]", "Now Click (250 500).", "```\nclick(x=250.0, y=500)\ndone[]\n```"]
)
def test_a_click_may_be_written_in_several_ways(reply):
    name, argument = parse_action(reply, SCREEN.tools)
    assert (name, SCREEN.point(argument)) == ("click", (200, 300))


@given(st.integers(-50, 1100), st.integers(-50, 1100), st.booleans())
def test_a_click_is_on_the_screen_or_refused(x, y, scaled):
    screen = Screen(800, 600, scaled)
    argument = screen.argument_text("click", {"x": x, "y": y})
    if 0 <= x <= screen.extent[0] and 0 <= y <= screen.extent[1]:
        assert screen.point(argument) == pytest.approx((min(x * 0.8**scaled, 799), min(y * 0.6**scaled, 599)))
    else:
        with pytest.raises(ValueError, match="off the screen"):
            screen.point(argument)


def test_keys_and_limits():
    spelt = {"ENTER": "Enter", "ctrl + A": "Control+a", "alt+left": "Alt+ArrowLeft", "page_down": "PageDown", "+": "+"}
    assert {key: key_combination(key) for key in spelt} == spelt
    for check, argument in [
        (key_combination, "ctrl+V"),
        (key_combination, "a+b"),
        (key_combination, "é"),
        (key_combination, ""),
        (text_to_type, "x" * 1001),
    ]:
        with pytest.raises(ValueError):
            check(argument)
    for name, arguments in [("goto", {}), ("click", {"x": 1}), ("type", {"text": ["a"]})]:
        with pytest.raises(ValueError, match=name):
            SCREEN.argument_text(name, arguments)


def test_a_site_is_its_scheme_host_and_port():
    site = Site("https://Shop.test/app/", [])
    assert site.start_url("cart?a=1") == "https://Shop.test/app/cart?a=1" and site.allows("https://shop.test:443")
    others = ["http://shop.test/", "https://shop.test:444/", "https://shop.test.other.test/", "//other.test"]
    for start in [*others, "https://shop.test@other.test/", "\\\\other.test", "file:///page", "javascript:1", 3]:
        with pytest.raises(ValueError, match="a path on the site"):
            site.start_url(start)


def test_a_folder_serves_only_its_own_visible_files(tmp_path):
    root = tmp_path / "site"
    root.mkdir()
    for file in (root / "a b.html", root / ".env", tmp_path / "secret"):
        file.write_text("x")
    (root / "link").symlink_to(tmp_path / "secret")
    folder = FolderSite(str(root), [])
    assert folder.file(f"{LOCAL}a%20b.html?q=1") == root / "a b.html"
    for path in (".env", "link", "../secret", "..%2fsecret", f"/{tmp_path}/secret", "%00", "x" * 5000, ""):
        assert folder.file(LOCAL + path) is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"site": "file:///pages"}, "an http or https URL"),
        ({"site": "http://a.test,*"}, "an http or https URL"),
        ({"site": "http://me:secret@a.test"}, "holds a password"),
        ({"site": "pages", "allow": ["https://*.test"]}, "not an origin"),
        ({"site": "pages", "allow": ["https://a.test/path"]}, "not an origin"),
        ({"site": "pages", "catalogue": "a.csv"}, "catalogue has no effect"),
        ({"site": "shop", "verifier": "a.py:f"}, "verifier has no effect"),
    ],
)
def test_bad_settings_are_refused(keys, cause):
    with pytest.raises((ValidationError, UserError), match=cause):
        BrowserWithShopSettings(**keys)


@pytest.mark.parametrize(
    ("site", "row", "cause"),
    [
        ("none", {}, "is not a folder"),
        (".", {"check": "1"}, "no page 'index.html'"),
        (".", {"start": "t.json"}, "`check`"),
    ],
)
def test_bad_tasks_are_refused(tmp_path, site, row, cause):
    (tmp_path / "t.json").write_text(json.dumps({"prompt": "Do it."} | row))
    with pytest.raises(UserError, match=cause):
        BrowserWithShopSettings(site=str(tmp_path / site)).read(str(tmp_path / "t.json"), "train")


def test_doctor_says_how_to_install_a_missing_browser(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    (check,) = BrowserWithShopSettings(site="shop").doctor(Context(1), [])
    assert not check.ok and "playwright install" in check.detail


@pytest.mark.slow
def test_a_model_that_cannot_see_is_refused(project):
    project.values["envs"] = [{"kind": "browser", "site": "shop"}]
    project.tasks([{"category": "hat"}])
    with pytest.raises(UserError, match="needs a model that sees"):
        project.train()
