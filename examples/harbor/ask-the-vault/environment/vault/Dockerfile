FROM debian:bookworm-slim
COPY serve.pl /
CMD ["perl", "/serve.pl"]
