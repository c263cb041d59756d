ARG BASE_IMAGE=docker.io/library/python:3.12-slim
FROM ${BASE_IMAGE}

COPY requirements/operator.lock /src/
RUN python3 -m pip install --no-cache-dir --no-deps --requirement /src/operator.lock
COPY . /src/
RUN python3 -m pip install --no-cache-dir --no-deps /src

USER 65532:65532
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["warmroute"]
CMD ["operator"]
