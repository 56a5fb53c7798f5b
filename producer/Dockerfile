# Build from the repository's root: docker build -f producer/Dockerfile .
FROM python:3.11-slim
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt \
        "/source[gateway,parquet,excel,remote]" \
    && useradd --uid 10001 --create-home dfastllm \
    && install -d -o dfastllm /jobs
USER 10001
WORKDIR /jobs
ENTRYPOINT ["dfastllm"]
CMD ["status"]
