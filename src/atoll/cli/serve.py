"""`atoll serve` runs the gateway by itself, on the embedded sampler and with no training."""

import asyncio
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from atoll.config.models import find_model
from atoll.config.plan import DEFAULT_CONTEXT
from atoll.config.tables import build
from atoll.core.errors import UserError
from atoll.core.records import Message, Task
from atoll.core.sampling import Budget
from atoll.core.vision import OPTIONAL_VISION, VisionSettings, read_json
from atoll.envs.answer import AnswerSettings
from atoll.gateway.gateway import GatewaySettings
from atoll.gateway.render import Renderer
from atoll.gateway.standalone import serve
from atoll.model.settings import ModelSettings, context_length
from atoll.report.card import prompt_notice

ADDS_EXAMPLES = "As in training, the run's worked examples come before each request that has no system message."


def _opening(recipe: dict[str, Any]) -> list[Message]:
    """Return the worked examples of a stored recipe after their system prompt, if all its environments agree."""
    prompts = [{key: env.get(key) for key in ("system", "examples")} for env in recipe["envs"] if env["kind"] != "file"]
    if not prompts or not prompts[0]["examples"] or any(prompt != prompts[0] for prompt in prompts):
        return []
    *opening, _ = AnswerSettings(**prompts[0]).opening(Task("", ""))
    return opening


def serve_model(
    model: dict[str, Any],
    gateway: dict[str, Any],
    temperature: float,
    max_tokens: int,
    key: str | None,
    ready: Callable[[str], None],
) -> None:
    """Serve until interrupted."""
    model_settings = build(ModelSettings, model, "", Path.cwd())
    gateway_settings = build(GatewaySettings, gateway, "", Path.cwd())
    if max_tokens < 1 or not (temperature == 0 or 0.01 <= temperature <= 100):
        raise UserError("--max-tokens must be at least 1, and --temperature 0 or from 0.01 to 100")
    named = find_model(model_settings.name)
    opening: list[Message] = []
    if named.source:
        recipe = tomllib.loads(named.source.run.file("recipe.toml").decode())
        opening = _opening(recipe)
        notice = ADDS_EXAMPLES if opening else prompt_notice(recipe)
        if notice:
            print(f"atoll: note: {notice}", file=sys.stderr)
    folder = named.folder
    # Some models load their vision tower only if the recipe asks. There is no recipe here, so it is always loaded.
    config = read_json(folder / "config.json")
    has_processor = any(folder.glob("*processor_config.json"))
    default_vision = VisionSettings() if config.get("model_type") in OPTIONAL_VISION and has_processor else None
    vision = named.vision or default_vision
    renderer = Renderer.load(folder, named.chat, vision)
    budget = Budget(0, max_tokens, context_length(folder) or DEFAULT_CONTEXT, temperature=temperature)

    from atoll.model.compute import Compute
    from atoll.model.hardware import choose
    from atoll.model.network import Network
    from atoll.sample.engine import Engine

    async def main() -> None:
        with Compute() as compute:
            hardware = await compute(choose, model_settings)
            network = await compute(Network.for_sampling, folder, hardware, None, vision)
            engine = await compute(Engine, network, compute)
            server = serve(renderer, engine, gateway_settings, budget, key=key, ready=ready, opening=opening)
            await asyncio.gather(engine.run(), server)

    asyncio.run(main())
