"""Link a figure of the report to the episodes that it counted."""

from dataclasses import dataclass
from urllib.parse import quote, urlencode


@dataclass(frozen=True)
class Example:
    id: str  # the episode's, as `atoll export` prints it
    task_id: str
    prompt: str  # its end
    reply: str  # a part of what the policy wrote
    reward: float


@dataclass(frozen=True)
class Counted:
    """So many `episodes`, out `of` so many. Add `link` to the viewer's address to list them."""

    episodes: int
    of: int
    link: str
    examples: list[Example]

    @property
    def share(self) -> float:
        return self.episodes / self.of


def episodes_link(**parameters: object) -> str:
    """Return the viewer's address for a list of episodes. `viewer/episodes.py` describes the parameters."""
    return "#" + urlencode({"tab": "episodes", **parameters}, safe="/", errors="replace")


def figure_name(*parts: object) -> str:
    """Return the name by which the viewer finds a figure's episodes again, without having to list them all."""
    return "/".join(quote(str(part), safe=" ", errors="surrogatepass") for part in parts)
