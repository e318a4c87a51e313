FROM debian:bookworm-slim
WORKDIR /app
RUN command -v git || (apt-get update && apt-get install -y --no-install-recommends git)
COPY history.sh /tmp/
RUN bash /tmp/history.sh && rm /tmp/history.sh
