ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${RUNTIME_IMAGE}
RUN command -v nft || { apt-get update && apt-get install -y --no-install-recommends nftables; }
CMD ["sleep", "infinity"]
