FROM python:3.14-slim

ENV PATH=/opt/memoryd/bin:$PATH \
    HF_HUB_CACHE=/opt/models \
    MEMORYD_HOME=/data \
    MEMORYD_SERVER__HOST=0.0.0.0

RUN --mount=type=bind,target=/source \
    python -m venv /opt/memoryd \
    && pip install --no-cache-dir "/source[postgres]" \
    && useradd --uid 1000 --create-home memoryd \
    && install --directory --owner memoryd --group memoryd --mode 700 /data /opt/models

USER 1000:1000

# Download the default embedder, so that the first start needs no network.
RUN python -c "from memoryd.core.config import Settings; from memoryd.llm.embedders import load_embedder; load_embedder(Settings())"

VOLUME /data
EXPOSE 8765
# http.client, because urllib would send the request to HTTP_PROXY.
HEALTHCHECK --start-period=60s --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8765); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["memoryd"]
CMD ["run"]
