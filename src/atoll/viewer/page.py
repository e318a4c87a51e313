"""Assemble the page as one HTML document. Its security policy lets it run its own script and load nothing else."""

import base64
import hashlib
import json
from pathlib import Path

from atoll.viewer.runs import Json

STATIC = Path(__file__).with_name("static")
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>atoll</title>
<style>{style}</style>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="shared">{data}</script>
<script>{script}</script>
</html>
"""


def page(shared: Json | None = None) -> str:
    """Return the page. With `shared`, it embeds all of its data. Without, it fetches the data from its server."""
    style = _joined("*.css", first=("style",))
    script = '"use strict";\n' + _joined("*.js", first=("dom", "data"), last=("app",))
    image_sources = "data:" if shared else "data: 'self'"
    connect_sources = "'none'" if shared else "'self'"
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src {image_sources}; "
        f"connect-src {connect_sources}; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'"  # so that no text can be set as HTML, even by mistake
    )
    return PAGE.format(policy=policy, style=style, script=script, data=json.dumps(shared).replace("<", "\\u003c"))


def _joined(pattern: str, first: tuple[str, ...], last: tuple[str, ...] = ()) -> str:
    """Return the text of all the static files of one kind. Those that are not named come in between, by name."""
    files = {path.stem: path for path in sorted(STATIC.glob(pattern))}
    others = [name for name in files if name not in first + last]
    return "\n".join(files[name].read_text("utf-8") for name in [*first, *others, *last])


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
