#   docker build --tag corelane .
#   docker run --publish 127.0.0.1:9092:9092 --volume corelane:/var/lib/corelane corelane
#
# Docker's default seccomp profile blocks io_uring, so the node uses its portable runtime.
# docs/installation.md shows how to allow io_uring, which is faster.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --profile dist && strip target/dist/corelane

FROM debian:bookworm-slim
# The authorities are for the HTTPS address of an OAuth issuer. Kafka's image has its data in
# /var/lib/kafka/data.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
    && rm --recursive /var/lib/apt/lists/* \
    && groupadd --gid 10001 corelane \
    && useradd --uid 10001 --gid corelane --no-log-init --home-dir /var/lib/corelane corelane \
    && install --directory --mode 700 --owner corelane --group corelane \
        /var/lib/corelane /var/lib/corelane-host /var/lib/kafka/data
COPY --from=build /src/target/dist/corelane /usr/local/bin/corelane
COPY packaging/docker/server.properties /etc/corelane/server.properties
ENV XDG_STATE_HOME=/var/lib/corelane-host
# Turns on the KAFKA_* variables and the files of Kafka's image.
ENV CORELANE_IMAGE_ROOT=/
USER 10001:10001
VOLUME /var/lib/corelane
EXPOSE 9092
ENTRYPOINT ["corelane"]
CMD ["serve", "/etc/corelane/server.properties"]
