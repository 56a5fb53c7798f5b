#!/bin/bash
# One worker for each GPU, until the queue has been empty for two minutes:
#   dfastllm submit rows.jsonl && sbatch --array=1-4 workers.sbatch
# Export DFASTLLM_MODEL, DFASTLLM_REDIS_URL and DFASTLLM_REDIS_PASSWORD_FILE first.
#SBATCH --job-name=dfastllm
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60

# With exec, Slurm's SIGTERM reaches the worker, which hands back what it cannot finish.
exec dfastllm worker --exit-when-idle "${IDLE_SECONDS:-120}" --drain-seconds 20
