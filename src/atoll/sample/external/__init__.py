"""vLLM and SGLang."""

from contextlib import AbstractAsyncContextManager

from atoll.sample.server import Replica, Server


def connect(replica: Replica) -> AbstractAsyncContextManager[Server]:
    raise NotImplementedError
