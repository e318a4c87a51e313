"""A sampler that says what a test tells it to."""

import inspect

from atoll.core.sampling import Completion


class ScriptedSampler:
    """`script` is a list of replies, given in order, or a function (plain or async) of the decoded prompt.

    A reply is a text, which gets the stop token; or a list of ids, used as it is; or an exception, which is raised.
    A reply longer than the request allows is cut, with a length stop. `requests` and `completions` keep what passed.
    """

    def __init__(self, renderer, script, version=0):
        self.renderer, self.version = renderer, version
        self.script = script if callable(script) else list(script)
        self.requests, self.completions = [], []

    async def generate(self, request):
        self.requests.append(request)
        reply = self.script(self.renderer.decode(request.prompt_ids)) if callable(self.script) else self.script.pop(0)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, BaseException):
            raise reply
        ids = self.ids(reply) if isinstance(reply, str) else list(reply)
        ids = ids[: request.max_tokens]
        finish = "stop" if ids and ids[-1] in request.stop_ids else "length"
        self.completions.append(Completion(ids, [-0.5] * len(ids), [(self.version, len(ids))], finish))
        return self.completions[-1]

    def ids(self, text):
        """The ids of `text`, ended as the template ends a reply unless the text brings its own stop token."""
        ids, stops = self.renderer.encode(text), self.renderer.stop_ids
        if ids and ids[-1] in stops:
            return ids
        ending = self.renderer.encode("".join(self.renderer.template.endings))
        return [*ids, next((id for id in ending if id in stops), stops[0])]
