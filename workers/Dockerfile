# Build from the repository's root: docker build -f workers/Dockerfile .
# torch's Linux wheel brings its own CUDA libraries, so the host needs only a driver.
FROM python:3.11-slim
COPY . /source
RUN pip install --no-cache-dir "/source[worker]" \
    && useradd --uid 10001 --create-home dfastllm \
    && install -d -o dfastllm /models
USER 10001
ENV HF_HOME=/models
EXPOSE 9400
ENTRYPOINT ["dfastllm"]
CMD ["worker", "--metrics-port", "9400"]
