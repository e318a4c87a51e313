"""One visit to the shop: the state machine behind both faces."""

from collections import Counter
from dataclasses import dataclass

from atoll.core.environment import Grade
from atoll.recipes.shop.catalogue import BACK, BUY, NEXT, Catalogue, Goal, Product, fold

PAGE = 4  # results


@dataclass(frozen=True)
class Line:
    """A row of a page: text, buttons, and more text."""

    before: str = ""
    buttons: tuple[str, ...] = ()
    after: str = ""
    chosen: str | None = None


class Visit:
    def __init__(self, catalogue: Catalogue, goal: Goal) -> None:
        self.catalogue, self.goal = catalogue, goal
        self.results: list[Product] | None = None
        self.offset = 0
        self.product = catalogue.named[fold(goal.start)] if goal.start else None
        self.chosen: dict[str, str] = {}
        self.bought = False

    def search(self, query: str) -> None:
        if not self.bought:
            self.results, self.offset, self.product, self.chosen = self.catalogue.search(query), 0, None, {}

    def click(self, label: str) -> bool:
        """Whether the page has that button."""
        button = next((each for line in self.page() for each in line.buttons if fold(each) == fold(label)), None)
        if button is None:
            return False
        if button == BUY:
            self.bought = True
        elif button == BACK and self.product:
            self.product, self.chosen = None, {}
        elif button in (BACK, NEXT):
            self.offset += PAGE if button == NEXT else -PAGE
        elif self.product:
            self.chosen.update([_options(self.product)[button]])
        else:
            self.product = self.catalogue.named[fold(button)]
        return True

    def page(self) -> list[Line]:
        if self.product and self.bought:
            return [Line(f"You bought {', '.join([self.product.name, *self.chosen.values()])}.")]
        if self.product:
            lines, options = [Line(f"{self.product.name}: {_summary(self.product)}")], _options(self.product)
            for key in self.product.options:
                labels = {value: label for label, (each, value) in options.items() if each == key}
                lines.append(Line(f"{key}:", tuple(labels.values()), chosen=labels.get(self.chosen.get(key, ""))))
            return [*lines, Line(buttons=(BACK, BUY))]
        if not self.results:
            return [Line("Search the shop." if self.results is None else "Nothing was found.")]
        lines = [Line("", (each.name,), _summary(each)) for each in self.results[self.offset : self.offset + PAGE]]
        more = (BACK,) * bool(self.offset) + (NEXT,) * (self.offset + PAGE < len(self.results))
        return [*lines, Line(buttons=more)] if more else lines

    def grade(self) -> Grade:
        if not (self.product and self.bought):
            return Grade(0.0, {"feedback": "Nothing was bought."})
        goal, product = self.goal, self.product
        unmet = goal.unmet(product, self.chosen) if goal.fits(product) else [f"in the category {goal.category}"]
        feedback = {"feedback": f"What was bought is not {', '.join(unmet)}."} if unmet else {}
        return Grade(goal.reward(product, self.chosen), {"bought": product.name, "options": self.chosen, **feedback})


def _summary(product: Product) -> str:
    return ", ".join([*product.attributes, f"${product.price:.2f}".removesuffix(".00")])


def _options(product: Product) -> dict[str, tuple[str, str]]:
    """By their buttons' labels. A value that would read like another button has its option's name before it."""
    pairs = [(key, value) for key, values in product.options.items() for value in values]
    uses = Counter(map(fold, [BUY, BACK, NEXT, *(value for _, value in pairs)]))
    return {value if uses[fold(value)] == 1 else f"{key}: {value}": (key, value) for key, value in pairs}
