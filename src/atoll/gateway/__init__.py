"""The gateway turns an agent's messages into token ids, samples a reply, and stores every model call as a turn."""
