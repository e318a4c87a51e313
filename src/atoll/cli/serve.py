"""The gateway alone, over the embedded sampler."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from atoll.config.load import build
from atoll.config.plan import DEFAULT_CONTEXT
from atoll.core.errors import UserError
from atoll.core.sampling import Budget
from atoll.core.vision import IF_ASKED, VisionSettings, read_json
from atoll.gateway.gateway import GatewaySettings
from atoll.gateway.render import ChatSettings, Renderer
from atoll.gateway.standalone import serve
from atoll.model.settings import ModelSettings, context_length, fetch


def serve_model(
    model: dict[str, Any],
    gateway: dict[str, Any],
    temperature: float,
    max_tokens: int,
    key: str | None,
    ready: Callable[[str], None],
) -> None:
    """Serve until interrupted."""
    settings, listening = build(ModelSettings, model, "", Path.cwd()), build(GatewaySettings, gateway, "", Path.cwd())
    if max_tokens < 1 or not (temperature == 0 or 0.01 <= temperature <= 100):
        raise UserError("--max-tokens must be at least 1, and --temperature 0 or from 0.01 to 100")
    folder = fetch(settings.name)
    # No recipe is here to ask for the tower of a model that loads it only if asked.
    config, processor = read_json(folder / "config.json"), any(folder.glob("*processor_config.json"))
    vision = VisionSettings() if config.get("model_type") in IF_ASKED and processor else None
    renderer = Renderer.load(folder, ChatSettings(), vision)
    budget = Budget(0, max_tokens, context_length(folder) or DEFAULT_CONTEXT, temperature=temperature)

    from atoll.model.compute import Compute
    from atoll.model.hardware import choose
    from atoll.model.network import Network
    from atoll.sample.engine import Engine

    async def main() -> None:
        with Compute() as compute:
            hardware = await compute(choose, settings)
            engine = Engine(await compute(Network.for_sampling, folder, hardware, None, vision), compute)
            await asyncio.gather(engine.run(), serve(renderer, engine, listening, budget, key=key, ready=ready))

    asyncio.run(main())
