# From the project's root: docker build -f deploy/Dockerfile -t streamproc:0.1.0 .
FROM python:3.14-slim

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY sketches sketches
COPY streamproc streamproc
COPY deploy/demo-producer.py /opt/
RUN pip install --no-cache-dir --constraint constraints.txt '.[msk,registry]' \
    && useradd --no-log-init --create-home --uid 10001 streamproc \
    && install --directory --owner 10001 /var/cache/streamproc /var/lib/streamproc

USER 10001
WORKDIR /home/streamproc
# Kernels are compiled at first use, for the processor that runs them. Under a read-only root, mount a volume here.
ENV NUMBA_CACHE_DIR=/var/cache/streamproc
# Table mode keeps its index here. If it is lost, the topic is read again.
ENV STREAMPROC_DATA_DIR=/var/lib/streamproc
# The server binds loopback. STREAMPROC_WEB_HOST=0.0.0.0 exposes the probes and metrics, but not the live page.
EXPOSE 6066
ENTRYPOINT ["streamproc"]
CMD ["worker"]
