FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md ./
COPY src src
RUN python -m venv /opt/gapfield \
    && /opt/gapfield/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim
COPY --from=build /opt/gapfield /opt/gapfield
ENV PATH=/opt/gapfield/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/gapfield \
    GAPFIELD_STORE=sqlite:////data/models.db
RUN useradd --uid 10001 --create-home gapfield \
    && install --directory --owner gapfield /data /var/cache/gapfield
USER 10001
WORKDIR /data
# Precompiles the kernels. A replica on a different CPU recompiles them into NUMBA_CACHE_DIR.
RUN python -c "from gapfield.app.http.server import WARM_UP; WARM_UP()"

EXPOSE 8000
# The empty ProxyHandler makes the health check ignore http_proxy.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python", "-c", \
    "import os; from urllib import request; \
    port = os.getenv('GAPFIELD_PORT', ''); port = port if port.isdigit() else 8000; \
    request.build_opener(request.ProxyHandler({})).open(f'http://127.0.0.1:{port}/health/ready')"]
CMD ["gapfield", "serve", "--host", "0.0.0.0"]
