"""The shop's pages in HTML. All sizes are relative to the window, so a page looks the same in any viewport."""

from urllib.parse import parse_qs, urlsplit

from jinja2 import Template

from atoll.recipes.shop.visit import Visit

# Every form sends the page's number, so that going back in the history does not press a button again.
PAGE = Template(
    """<!doctype html><meta charset="utf-8"><title>Shop</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { margin: 0; font: 4.4vmin sans-serif; color: #111; overflow-wrap: anywhere }
form { display: flex; flex-wrap: wrap; align-items: center; gap: 2vmin; margin: 0; padding: 1.5vmin 3vmin }
header form { background: #17405c; padding: 3vmin }
input, button { font: inherit; flex: 1 1 20%; min-width: 0; padding: 2vmin 1vmin; border: 0; border-radius: 1.5vmin }
input { flex-grow: 9 }
main form { min-height: 13vmin }
main button { min-height: 13vmin; background: #dbe7f0 }
main button[aria-pressed] { background: #17405c; color: white }
main button[value=Buy] { background: #f5b931 }
span { flex: 1 1 15% }
span:first-of-type:not(:last-child) { flex-grow: 0 }
</style>
<header><form action="/"><input type="hidden" name="page" value="{{ number }}">
<input name="words" aria-label="Search words" autocomplete="off" spellcheck="false">
<button>Search</button></form></header>
<main>{% for line in lines %}<form action="/"><input type="hidden" name="page" value="{{ number }}">
{% if line.before %}<span>{{ line.before }}</span>{% endif %}
{% for label in line.buttons %}
<button name="button" value="{{ label }}"
{% if label == line.chosen %} aria-pressed="true"{% endif %}>{{ label }}</button>
{% endfor %}
{% if line.after %}<span>{{ line.after }}</span>{% endif %}</form>{% endfor %}</main>""",
    autoescape=True,
)


class Storefront:
    """Answers a browser's requests for one visit."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self._page_number = 0

    def get(self, url: str) -> str:
        """Do the click or the search that the URL asks for, and return the page that follows."""
        query = {key: values[0] for key, values in parse_qs(urlsplit(url).query).items()}
        if query.get("page") == str(self._page_number):
            self._page_number += 1
            if "button" in query:
                self.visit.click(query["button"])
            else:
                self.visit.search(query.get("words", ""))
        return PAGE.render(lines=self.visit.page(), number=self._page_number)
