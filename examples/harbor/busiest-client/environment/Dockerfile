FROM debian:bookworm-slim
WORKDIR /app
COPY files/ ./
