"""The state of one visit to the shop, and its pages. The text shop and the HTML shop both show these."""

from collections import Counter
from dataclasses import dataclass

from atoll.core.environment import Grade
from atoll.core.explanation import compared
from atoll.recipes.shop.catalogue import BACK, BUY, NEXT, Catalogue, Goal, Product, fold

RESULTS_PER_PAGE = 4


@dataclass(frozen=True)
class Line:
    """A row of a page: text, buttons, and more text."""

    before: str = ""
    buttons: tuple[str, ...] = ()
    after: str = ""
    chosen: str | None = None  # the button that is shown as pressed


class Visit:
    def __init__(self, catalogue: Catalogue, goal: Goal) -> None:
        self.catalogue = catalogue
        self.goal = goal
        self.results: list[Product] | None = None  # None before the first search
        self.offset = 0  # the index of the first result that is shown
        self.product = catalogue.named[fold(goal.start)] if goal.start else None  # the one whose page is open
        self.chosen: dict[str, str] = {}  # the value that is chosen for each of its options
        self.bought = False

    def search(self, query: str) -> None:
        if self.bought:
            return
        self.results = self.catalogue.search(query)
        self.offset = 0
        self._leave_product()

    def click(self, label: str) -> bool:
        """Click a button. Return False if the page has none with that label."""
        buttons = (button for line in self.page() for button in line.buttons)
        button = next((button for button in buttons if fold(button) == fold(label)), None)
        if button is None:
            return False
        if button == BUY:
            self.bought = True
        elif button == BACK and self.product:
            self._leave_product()
        elif button == BACK:
            self.offset -= RESULTS_PER_PAGE
        elif button == NEXT:
            self.offset += RESULTS_PER_PAGE
        elif self.product:
            option, value = _option_buttons(self.product)[button]
            self.chosen[option] = value
        else:
            self.product = self.catalogue.named[fold(button)]
        return True

    def page(self) -> list[Line]:
        if self.product and self.bought:
            return [Line(f"You bought {', '.join([self.product.name, *self.chosen.values()])}.")]
        if self.product:
            return self._product_page(self.product)
        if self.results is None:
            return [Line("Search the shop.")]
        if not self.results:
            return [Line("Nothing was found.")]
        return self._results_page(self.results)

    def grade(self) -> Grade:
        if not (self.product and self.bought):
            return Grade(0.0, compared(self.goal, "no purchase") | {"feedback": "Nothing was bought."})
        if self.goal.matches_category(self.product):
            unmet = self.goal.unmet(self.product, self.chosen)
        else:
            unmet = [f"in the category {self.goal.category}"]
        found = ", ".join([self.product.name, *self.chosen.values(), f"${self.product.price:g}"])
        info = compared(self.goal, found) | {"bought": self.product.name, "options": self.chosen}
        if unmet:
            info["feedback"] = f"What was bought is not {', '.join(unmet)}."
        return Grade(self.goal.reward(self.product, self.chosen), info)

    def _leave_product(self) -> None:
        self.product = None
        self.chosen = {}

    def _product_page(self, product: Product) -> list[Line]:
        lines = [Line(f"{product.name}: {_summary(product)}")]
        buttons = _option_buttons(product)
        for option in product.options:
            labels = {value: label for label, (name, value) in buttons.items() if name == option}
            chosen_label = labels.get(self.chosen.get(option, ""))
            lines.append(Line(f"{option}:", tuple(labels.values()), chosen=chosen_label))
        return [*lines, Line(buttons=(BACK, BUY))]

    def _results_page(self, results: list[Product]) -> list[Line]:
        end = self.offset + RESULTS_PER_PAGE
        lines = [Line(buttons=(product.name,), after=_summary(product)) for product in results[self.offset : end]]
        navigation = []
        if self.offset:
            navigation.append(BACK)
        if end < len(results):
            navigation.append(NEXT)
        if navigation:
            lines.append(Line(buttons=tuple(navigation)))
        return lines


def _summary(product: Product) -> str:
    return ", ".join([*product.attributes, f"${product.price:.2f}".removesuffix(".00")])


def _option_buttons(product: Product) -> dict[str, tuple[str, str]]:
    """Return the option and the value that each button chooses, by the button's label.

    The label is the value. If that would read like another button, the option's name goes before it.
    """
    pairs = [(option, value) for option, values in product.options.items() for value in values]
    uses = Counter(fold(label) for label in [BUY, BACK, NEXT, *(value for _, value in pairs)])
    return {value if uses[fold(value)] == 1 else f"{option}: {value}": (option, value) for option, value in pairs}
