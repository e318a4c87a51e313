"""The three HTTP APIs of the gateway. Each translates its requests to a `ChatRequest`, and our replies back."""
