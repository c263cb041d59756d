# The tag must be the vLLM release that pyproject.toml names.
ARG BASE_IMAGE=docker.io/vllm/vllm-openai:v0.36.0
FROM ${BASE_IMAGE}

# No lock file: pip keeps the releases that vLLM came with, and adds only what is missing.
COPY . /src/
RUN python3 -m pip install --no-cache-dir /src

# The unprivileged user of vLLM's image.
USER 2000:0
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["warmroute"]
