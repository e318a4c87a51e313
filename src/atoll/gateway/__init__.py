"""Messages in, token ids out, and a record of every model call."""
