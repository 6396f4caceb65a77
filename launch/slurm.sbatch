#!/usr/bin/env bash
# Runs launch/torchrun.sh on every node of a Slurm job. Submit it from the environment that has msa-dist:
#
#   sbatch --nodes 4 launch/slurm.sbatch train --config launch/recipes/llama-8b-1m-h100.yaml
#
# torchrun restarts after a failed rank, and Slurm requeues the job after a failed node. Ten minutes before
# the time limit the trainer saves, and the job requeues itself if it has made a new checkpoint. Each time
# the run resumes by itself.
# Options of sbatch override those below. torchrun.sh's settings apply, and one more:
#
#   LAUNCH_DIR  the folder of torchrun.sh (launch, in the folder that the job was submitted from)
#
#SBATCH --job-name=msa-dist
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

: "${SLURM_JOB_ID:?submit this script with sbatch}"
# Slurm runs a copy of this script, so its own path says nothing.
launcher=${LAUNCH_DIR:-$SLURM_SUBMIT_DIR/launch}/torchrun.sh
if [[ ! -f $launcher ]]; then
    echo "$launcher does not exist: set LAUNCH_DIR to the folder of torchrun.sh" >&2
    exit 2
fi

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*}
export NODES=$SLURM_JOB_NUM_NODES
export JOB_ID=$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}

output_dir=
previous=
for word; do
    [[ $previous != --output_dir ]] || output_dir=$word
    case $word in
        --output_dir=*) output_dir=${word#*=} ;;
        --config*) output_dir= ;;
    esac
    previous=$word
done
if [[ -z $output_dir && ${1:-} == train ]]; then
    ask_recipe='import sys, msa_dist.recipe.parsing as p; print(p.parse_recipe(sys.argv[2:]).output_dir)'
    output_dir=$("${PYTHON:-python}" -c "$ask_recipe" "$@")
fi
checkpoints=${output_dir/#\~\//${HOME:-}/}/checkpoints

newest_checkpoint() {
    local folders
    touch -c -- "$checkpoints" 2>/dev/null || true # or NFS may show a listing that is a minute old
    folders=("$checkpoints"/step-*)
    echo "${folders[-1]}"
}
resumed_from=$(newest_checkpoint)

out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# In the background, since bash runs no trap while it waits for a command. No node is killed because
# another has ended: the others may still be saving.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE" bash "$launcher" "$@" &
step=$!
status=0
wait "$step" || status=$?

if $out_of_time; then
    status=0
    wait "$step" || status=$?
    if ((status != 0)) && [[ $(newest_checkpoint) == "$resumed_from" ]]; then
        echo "The time ran out before a new checkpoint, so the job is not requeued: raise sbatch's --time" >&2
    elif ((status != 0)); then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
