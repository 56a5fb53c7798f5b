#!/bin/bash
# One worker for each GPU, until the queue has been empty for two minutes:
#   dfastllm submit rows.jsonl && sbatch --array=1-4 workers.sbatch
# Export DFASTLLM_MODEL, DFASTLLM_REDIS_URL and DFASTLLM_REDIS_PASSWORD_FILE first.
# A worker that still has work near the time limit is requeued. `scancel` ends it for good.
#SBATCH --job-name=dfastllm
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# On SIGTERM, the worker hands back what it cannot finish.
stop() { was_signalled=1; kill -TERM "$worker" 2>/dev/null; }
trap 'out_of_time=1; stop' USR1
trap 'cancelled=1; stop' TERM

dfastllm worker --exit-when-idle "${IDLE_SECONDS:-120}" --drain-seconds 20 &
worker=$!
[[ $was_signalled ]] && stop  # it came before the worker's id was known
was_signalled=1
while [[ $was_signalled ]]; do  # a signal ends `wait` early
  was_signalled=
  wait "$worker"
  status=$?
done

# Slurm itself requeues after a preemption or a node's failure, but not at the time limit.
if [[ $out_of_time && ! $cancelled ]]; then
  # One task of an array has the array's own id, which would requeue them all.
  job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
  scontrol requeue "${job:-$SLURM_JOB_ID}" && exit 0
  echo "The time limit is near, work may be left, and the requeue failed: sbatch again." >&2
  exit 1
fi
exit "$status"
