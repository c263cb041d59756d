# The frontend. It also runs workers with the sim engine, and engine files that need no other library.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim
FROM ${BASE_IMAGE}

COPY requirements/base.lock /src/
RUN python3 -m pip install --no-cache-dir --no-deps --requirement /src/base.lock
COPY . /src/
RUN python3 -m pip install --no-cache-dir --no-deps /src

# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV PYTHONUNBUFFERED=1
# NumPy only copies token ids here. It would start a thread for each of the node's cores.
ENV OPENBLAS_NUM_THREADS=1
ENTRYPOINT ["warmroute"]
