# docker build -f docker/Dockerfile --target gpu -t gaitdef:gpu .    (or cpu)
# The base must be Debian or derived from it, with Python 3.14 and its headers.
ARG BASE_IMAGE=python:3.14-slim-bookworm
FROM ${BASE_IMAGE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM base AS builder
ENV UV_PROJECT_ENVIRONMENT=/opt/gaitdef UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
RUN python -m pip install uv==0.14.1
WORKDIR /src
COPY pyproject.toml uv.lock .python-version ./
COPY scripts/setup scripts/uv scripts/

# The libraries have their own layer, so a change to the source does not download them again.
FROM builder AS libraries-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN TORCH_INDEX="${TORCH_INDEX}" scripts/setup postgres --no-install-project

# PyTorch's wheels on PyPI include CUDA, so the host supplies only its driver.
FROM builder AS libraries-gpu
RUN TORCH_INDEX="" scripts/setup postgres --no-install-project

FROM builder AS wheel
COPY . .
RUN uv build --wheel --out-dir /wheel

FROM builder AS video-models
RUN uv export --frozen --no-emit-project --prune torch --output-file /requirements.txt --quiet \
    && uv pip install --system --no-deps --requirements /requirements.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel uv pip install --system --no-deps /wheel/*.whl \
    && GAITDEF_VIDEO_MODELS=/opt/video-models gaitdef download && chmod -R a+rX /opt/video-models

FROM base AS runtime
COPY --from=video-models /opt/video-models /opt/video-models
ENV GAITDEF_VIDEO_MODELS=/opt/video-models
RUN useradd --uid 10001 --home-dir /cache gaitdef && install -d -o gaitdef -g gaitdef -m 700 /data /data/recordings /cache
# Compiled kernels are loaded from /cache, so it cannot be a tmpfs that forbids execution.
ENV PATH=/opt/gaitdef/bin:$PATH GAITDEF_DATA_DIR=/data NUMBA_CACHE_DIR=/cache/numba TRITON_CACHE_DIR=/cache/triton
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=180s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["gaitdef"]
CMD ["serve", "--host", "0.0.0.0"]

FROM runtime AS cpu
# Numba's kernels share PyTorch's threads through OpenMP. Debian drops old versions of its packages, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=libraries-cpu /opt/gaitdef /opt/gaitdef
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip --python /opt/gaitdef install --no-deps /wheel/*.whl && pip --python /opt/gaitdef check
ENV GAITDEF_DEVICE=cpu
USER 10001
# So that a new container on this kind of CPU does not compile its kernels as it starts.
RUN ["python", "-c", "from gaitdef.model.embedder import Embedder; Embedder().warm_up()"]
# This comes last, because some builders discard what is written to a volume after it is declared.
VOLUME ["/data", "/cache"]

FROM runtime AS gpu
# Triton compiles a launcher at start.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=libraries-gpu /opt/gaitdef /opt/gaitdef
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip --python /opt/gaitdef install --no-deps /wheel/*.whl && pip --python /opt/gaitdef check
# Not `auto`: with no GPU it stops and says so, where it would otherwise serve slowly.
ENV GAITDEF_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
VOLUME ["/data", "/cache"]
