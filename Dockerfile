# The base needs Python 3.11 or later as `python3`, with its venv module, and `useradd`.
ARG BASE=python:3.12-slim

# A stage of its own, so that the image keeps neither the wheels nor a password in the index's URL.
FROM ${BASE} AS build
# pip reads the last three from its environment.
ARG EXTRAS PACKAGES PIP_INDEX_URL PIP_NO_INDEX PIP_CERT
COPY . /src
# It installs the checkout, or else warmgraph's own wheel from wheels/.
RUN cd /src && mkdir -p wheels \
    && if [ -f pyproject.toml ]; then set -- .; else set -- ./wheels/warmgraph-*.whl; fi \
    && if [ $# != 1 ] || [ ! -e "$1" ]; then \
        echo "Build in a checkout, or put exactly one wheel of warmgraph in wheels/." >&2; exit 1; fi \
    && python3 -m venv /opt/warmgraph \
    && /opt/warmgraph/bin/pip install --no-cache-dir --disable-pip-version-check \
        --find-links wheels "$1${EXTRAS:+[$EXTRAS]}" ${PACKAGES}

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/warmgraph \
        --shell /usr/sbin/nologin warmgraph \
    && install -d -o warmgraph -g warmgraph -m 700 /var/lib/warmgraph /var/cache/warmgraph
ENV PATH=/opt/warmgraph/bin:${PATH} \
    XDG_CACHE_HOME=/var/cache/warmgraph \
    WARMGRAPH_STATE_DIR=/var/lib/warmgraph \
    WARMGRAPH_HOST=0.0.0.0 \
    WARMGRAPH_LOG_FORMAT=json
USER 10001:10001
VOLUME /var/lib/warmgraph
EXPOSE 8765
# The service writes its address into the state directory, so this follows a change of port.
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s --retries=6 \
    CMD no_proxy='*' python3 -I -S -c \
        'import sys, urllib.request; urllib.request.urlopen(sys.argv[1])' \
        "$(cat "$WARMGRAPH_STATE_DIR/url")/healthz"
CMD ["warmgraph", "serve"]
# Last, so that a change to the source remakes only this layer.
COPY --from=build /opt/warmgraph /opt/warmgraph
