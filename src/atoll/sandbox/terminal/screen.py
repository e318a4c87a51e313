"""Turn what programs write to a terminal into the text that a person would see."""

import re

from atoll.sandbox.terminal.device import COLUMNS, ROWS

_TOKEN = re.compile(
    r"(?P<text>[^\x00-\x08\x0a-\x1f\x7f]+)"
    r"|\x1b\[(?P<arguments>[0-?]*)[ -/]*(?P<action>[@-~])"
    r"|\x1b[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # a title, a link, or another string for the terminal itself
    r"|(?P<control>\x1b[ -/]*[0-~]|[\x00-\x1f\x7f])"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
# These are the numbers of xterm's private modes.
_APPLICATION_KEYS = 1
_BRACKETED_PASTE = 2004
_FULL_SCREEN = {47, 1047, 1049}


class Display:
    """Ordinary output is given once, as lines of any length. A full-screen program's screen is given each time."""

    def __init__(self) -> None:
        self._modes: set[int] = set()
        self._screen: _Page | None = None

    @property
    def full_screen(self) -> bool:
        return self._screen is not None

    @property
    def application_keys(self) -> bool:
        return _APPLICATION_KEYS in self._modes

    @property
    def takes_pastes(self) -> bool:
        # An editor takes pastes too, but would insert what was meant as one of its commands.
        return _BRACKETED_PASTE in self._modes and not self.full_screen

    def show(self, written: str) -> str:
        """Return what is to be seen after `written`."""
        plain = written.replace("\r\n", "\n")
        if not self._screen and not _CONTROL.search(plain):
            return plain
        log = _Page(fixed=False)
        for token in _TOKEN.finditer(written):
            page = self._screen or log
            if token["text"]:
                page.write(token["text"])
            elif token["control"]:
                page.control(token["control"])
            elif token["action"]:
                self._apply_sequence(page, token["action"], token["arguments"])
        if self._screen:
            return "\n".join(filter(None, [log.text().rstrip(), self._screen.text()]))
        return log.text()

    def _apply_sequence(self, page: "_Page", action: str, arguments: str) -> None:
        fields = arguments.removeprefix("?").split(";")
        numbers = [int(field[:6]) if field.isdigit() else 0 for field in fields]
        if not arguments.startswith(("?", ">", "<", "=")):
            page.apply_sequence(action, numbers)
        elif action == "h":
            self._modes |= {_APPLICATION_KEYS, _BRACKETED_PASTE}.intersection(numbers)
            if _FULL_SCREEN.intersection(numbers):
                self._screen = _Page(fixed=True)
        elif action == "l":
            self._modes.difference_update(numbers)
            if _FULL_SCREEN.intersection(numbers):
                self._screen = None


class _Page:
    """Lines of characters and a cursor. A `fixed` page has the terminal's size, and any other grows as needed."""

    def __init__(self, *, fixed: bool) -> None:
        self._fixed = fixed
        self._lines: list[list[str]] = [[] for _ in range(ROWS if fixed else 1)]
        self._row = self._column = 0
        self._saved = (0, 0)
        # On a fixed page, the rows from `_top` to `_bottom` scroll.
        self._top = 0
        self._bottom = ROWS - 1
        # The line that counts as the screen's first. A growing page takes the one that it is on when a program
        # first asks, so that `clear` hides nothing from an agent that has not seen it yet.
        self._origin = 0 if fixed else None

    def text(self) -> str:
        lines = ["".join(line) for line in self._lines]
        return "\n".join(line.rstrip() if self._fixed else line for line in lines)

    def write(self, text: str) -> None:
        if not self._fixed:
            self._put(text)
            return
        for character in text:
            if character == "\t":
                self._column = min(self._column // 8 * 8 + 8, COLUMNS - 1)
                continue
            if self._column >= COLUMNS:
                self._column = 0
                self._line_feed()
            self._put(character)

    def control(self, code: str) -> None:
        match code:
            case "\r":
                self._column = 0
            case "\b":
                self._column = max(0, self._column - 1)
            case "\n" | "\v" | "\f":
                self._line_feed()
            case "\x1bM" if self._fixed and self._row == self._top:  # a line feed upwards
                self._scroll(self._top, -1)
            case "\x1bM":
                self._move(self._row - 1, self._column)
            case "\x1b7":  # save the cursor
                self._saved = (self._row, self._column)
            case "\x1b8":  # restore it
                self._move(*self._saved)

    def apply_sequence(self, action: str, numbers: list[int]) -> None:
        """Carry out a control sequence. Those that change only colours or styles are ignored."""
        count = max(numbers[0], 1)
        second = max(numbers[1], 1) if len(numbers) > 1 else 1
        row, column = self._row, self._column
        line = self._lines[row]
        match action:
            case "A" | "F":  # cursor up
                self._move(row - count, column if action == "A" else 0)
            case "B" | "E":  # cursor down
                self._move(row + count, column if action == "B" else 0)
            case "C":  # cursor right
                self._move(row, column + count)
            case "D":  # cursor left
                self._move(row, column - count)
            case "G":  # go to a column
                self._move(row, count - 1)
            case "d":  # go to a row
                self._move(self._screen_row(count), column)
            case "H" | "f":  # go to a row and a column
                self._move(self._screen_row(count), second - 1)
            case "J":
                self._erase_page(numbers[0])
            case "K":
                self._erase_line(numbers[0])
            case "P":  # delete characters
                del line[column : column + count]
            case "X":  # blank characters
                line[column : column + count] = " " * len(line[column : column + min(count, COLUMNS)])
            case "@":  # insert blanks
                line[column:column] = " " * min(count, COLUMNS)
                if self._fixed:
                    del line[COLUMNS:]
            case "L" | "M" if self._fixed:  # insert or delete lines
                self._scroll(row, count if action == "M" else -count)
            case "S" | "T" if self._fixed:  # scroll up or down
                self._scroll(self._top, count if action == "S" else -count)
            case "r" if self._fixed:  # set the scrolling region
                self._bottom = min(second, ROWS) - 1 if second > 1 else ROWS - 1
                self._top = min(count - 1, self._bottom)
                self._move(0, 0)

    def _put(self, text: str) -> None:
        line = self._lines[self._row]
        line.extend(" " * (self._column - len(line)))
        line[self._column : self._column + len(text)] = text
        self._column += len(text)

    def _move(self, row: int, column: int) -> None:
        self._row = min(max(row, 0), len(self._lines) - 1)
        self._column = min(max(column, 0), max(COLUMNS - 1, len(self._lines[self._row])))

    def _screen_row(self, number: int) -> int:
        """Return the index of the screen's row `number`, counted from 1, and make sure that the line exists."""
        if self._origin is None:
            self._origin = self._row
        row = self._origin + min(number, ROWS) - 1
        self._lines += [[] for _ in range(row + 1 - len(self._lines))]
        return row

    def _line_feed(self) -> None:
        if not self._fixed:
            self._row += 1
            self._column = 0
            if self._row == len(self._lines):
                self._lines.append([])
        elif self._row == self._bottom:
            self._scroll(self._top, 1)
        else:
            self._move(self._row + 1, self._column)

    def _scroll(self, top: int, count: int) -> None:
        """Move the lines from `top` to the bottom of the scrolling region up by `count`, or down if it is negative."""
        region = self._lines[top : self._bottom + 1]
        blank: list[list[str]] = [[] for _ in range(min(abs(count), len(region)))]
        self._lines[top : self._bottom + 1] = region[count:] + blank if count > 0 else blank + region[:count]

    def _erase_line(self, part: int) -> None:
        """Erase from the cursor on (0), up to the cursor (1), or all of the line (2)."""
        line = self._lines[self._row]
        if part == 1 and self._column < COLUMNS:
            line[: self._column + 1] = " " * (self._column + 1)
        else:
            del line[self._column if part == 0 else 0 :]
            self._column = min(self._column, max(COLUMNS, len(line)))

    def _erase_page(self, part: int) -> None:
        """Erase from the cursor on (0), or all of the page (2)."""
        if part == 0:
            self._erase_line(0)
            first = self._row + 1
        elif part == 2:
            first = self._screen_row(1)
        else:
            return
        del self._lines[first:]
        self._lines += [[] for _ in range((ROWS if self._fixed else self._row + 1) - len(self._lines))]
        self._move(self._row, self._column)
