# Any Debian or Ubuntu with Python 3.11 or later, of any architecture.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
# iptables is only for removing kube-proxy's legacy rules, and nft for people who look at the node.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates iptables nftables python3 python3-nftables \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/log/apt /var/log/dpkg.log

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-pip
# pip stays in this stage, and installs into the venv from outside. It compiles the bytecode.
RUN python3 -m venv --without-pip /opt/kpx
ENV PIP_PYTHON=/opt/kpx/bin/python PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src
COPY requirements.txt .
# The optional secret is the CA bundle of a network that intercepts TLS.
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && pip install --no-deps --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY kpx kpx
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && pip install --no-deps . && pip check
# The async Kubernetes client is a fifth of the image, and the one module that uses the package does without.
RUN rm -r /opt/kpx/lib/python3*/site-packages/kubernetes/aio && /opt/kpx/bin/python -I -c "import kubernetes.config"

FROM runtime
LABEL org.opencontainers.image.title="kpx" \
      org.opencontainers.image.description="A Kubernetes Service proxy for nftables and IPVS"
COPY --from=build /opt/kpx /opt/kpx
COPY scripts/image-entrypoint.py /usr/local/bin/kpx
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
ENTRYPOINT ["kpx"]
CMD ["run"]
