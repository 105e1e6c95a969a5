# The two must share a Debian release, since the programs link against its C library.
ARG RUST_IMAGE=rust:1.91-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
ENV CARGO_PROFILE_RELEASE_STRIP=symbols
RUN cargo build --locked --release --bin pgsluice

# Built apart, so that the features of the herd's dependencies stay out of the pooler.
FROM build AS build-herd
RUN cargo build --locked --release --example herd

FROM ${RUNTIME_IMAGE} AS herd
COPY --from=build-herd /src/target/release/examples/herd /usr/local/bin/
USER 65534:65534
ENTRYPOINT ["herd"]
CMD ["work"]

# Last, so that it is the default target.
FROM ${RUNTIME_IMAGE} AS pgsluice
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/pgsluice /usr/local/bin/
USER 65534:65534
ENV PGSLUICE_LISTEN=0.0.0.0:6432 PGSLUICE_HTTP=0.0.0.0:9127
EXPOSE 6432 9127
ENTRYPOINT ["pgsluice"]
