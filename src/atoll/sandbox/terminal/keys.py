"""The bytes that a keyboard sends."""

import re

_NAMED = {
    "enter": "\r",
    "return": "\r",
    "tab": "\t",
    "space": " ",
    "escape": "\x1b",
    "esc": "\x1b",
    "backspace": "\x7f",
    "delete": "\x1b[3~",
    "pageup": "\x1b[5~",
    "pagedown": "\x1b[6~",
}
_CURSOR = {"up": "A", "down": "B", "right": "C", "left": "D", "home": "H", "end": "F"}
_CONTROL = re.compile(r"(?:ctrl[-+]|control[-+]|c-|\^)([a-z@\[\\\]^_])")
_ALT = re.compile(r"(?:alt[-+]|m-)(.)")


def key_codes(keys: str, *, application_mode: bool) -> str:
    """Translate words such as `escape :wq enter`. A word that names no key stands for its own characters.

    A program that has asked for `application_mode` expects other codes from the cursor keys.
    """
    codes = []
    for word in keys.split():
        name = word.lower()
        if name in _NAMED:
            codes.append(_NAMED[name])
        elif name in _CURSOR:
            codes.append(("\x1bO" if application_mode else "\x1b[") + _CURSOR[name])
        elif control := _CONTROL.fullmatch(name):
            codes.append(chr(ord(control[1]) & 0x1F))
        elif alt := _ALT.fullmatch(name):
            codes.append(f"\x1b{alt[1]}")
        else:
            codes.append(word)
    return "".join(codes)


def line_codes(text: str, *, pasting: bool) -> str:
    """Type `text` and Enter. With `pasting`, a line editor is told to take its tabs and line breaks as text."""
    text = text.replace("\r\n", "\n").removesuffix("\n").replace("\n", "\r")
    if pasting and ("\t" in text or "\r" in text):
        text = f"\x1b[200~{text}\x1b[201~"
    return f"{text}\r"
