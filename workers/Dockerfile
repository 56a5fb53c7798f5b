# Build from the repository's root: docker build -f workers/Dockerfile .
# torch's Linux wheel brings its own CUDA libraries, so the host needs only a driver: 580 or later.
FROM python:3.11-slim
# Triton and --compile build small programs when a worker starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[worker]" \
    && useradd --uid 10001 --create-home dfastllm \
    && install -d -o dfastllm /models
USER 10001
ENV HF_HOME=/models
# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 9400
ENTRYPOINT ["dfastllm"]
CMD ["worker", "--metrics-port", "9400"]
