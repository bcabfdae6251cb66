# Docker's default seccomp profile blocks io_uring, without which a node does not start. Run the
# image with a profile that also allows io_uring_setup, io_uring_enter and io_uring_register;
# docs/installation.md shows how to make one.
#
#   docker build --tag corelane .
#   docker run --security-opt seccomp=corelane-seccomp.json --ulimit memlock=67108864 \
#     --publish 127.0.0.1:9092:9092 --volume corelane:/var/lib/corelane corelane

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release

FROM debian:bookworm-slim
RUN groupadd --gid 10001 corelane \
    && useradd --uid 10001 --gid corelane --no-log-init --home-dir /var/lib/corelane corelane \
    && install --directory --mode 700 --owner corelane --group corelane \
        /var/lib/corelane /var/lib/corelane-host
COPY --from=build /src/target/release/corelane /usr/local/bin/corelane
COPY packaging/docker/server.properties /etc/corelane/server.properties
ENV XDG_STATE_HOME=/var/lib/corelane-host
USER 10001:10001
VOLUME /var/lib/corelane
EXPOSE 9092
ENTRYPOINT ["corelane"]
CMD ["serve", "/etc/corelane/server.properties"]
