FROM debian:bookworm-slim
WORKDIR /app
RUN useradd keeper && mkdir -p "keys/old site" && touch keys/web.key keys/web.pub "keys/old site/mail.key" \
    && chown -R keeper /app
