# From the repository's root:
#   docker build --file examples/deploy/Dockerfile --tag meshserve .
# JAX's wheels bring CUDA's libraries, so the host needs only its driver. For a CPU, add --build-arg EXTRAS=otel.

# The full image has the C++ compiler for the CPU kernels.
FROM python:3.12-bookworm AS build
ARG EXTRAS=cuda13,otel
WORKDIR /src
COPY . .
RUN python -m venv /opt/meshserve \
    && /opt/meshserve/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/meshserve /opt/meshserve
RUN useradd --uid 1000 --create-home meshserve && install --directory --owner meshserve /cache
USER 1000
# Models and compiled programs both go under /cache.
ENV PATH=/opt/meshserve/bin:$PATH XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000 50051
ENTRYPOINT ["meshserve", "serve", "--host", "0.0.0.0"]
