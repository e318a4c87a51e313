FROM debian:bookworm-slim
WORKDIR /app
RUN mkdir inbox done
