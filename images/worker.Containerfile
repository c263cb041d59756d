# The tag must be the vLLM release that pyproject.toml names.
ARG BASE_IMAGE=docker.io/vllm/vllm-openai:v0.36.0
FROM ${BASE_IMAGE}

# No lock file: the packages that vLLM came with are the constraints, so pip can only add what is missing. Left alone, it
# would replace vLLM's protobuf to suit the newest gRPC packages. The last step fails if anything has changed after all.
COPY . /src/
RUN python3 -m pip list --format=freeze --exclude=warmroute > /src/before.txt \
    && python3 -m pip install --no-cache-dir --constraint /src/before.txt /src \
    && python3 -m pip list --format=freeze > /src/after.txt \
    && ! grep --invert-match --line-regexp --fixed-strings --file=/src/after.txt /src/before.txt

# The unprivileged user of vLLM's image.
USER 2000:0
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["warmroute"]
