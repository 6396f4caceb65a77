#!/usr/bin/env bash
# Runs one node's share of a job. Start it on every node, with the same arguments:
#
#   NODES=4 MASTER_ADDR=node0 launch/torchrun.sh train --config launch/recipes/llama-8b-1m-h100.yaml
#
# The arguments are those of msa-dist. If a rank fails, all ranks start again, and the trainer resumes
# from its newest checkpoint. Settings, from the environment:
#
#   NODES          nodes in the job (1)
#   GPUS_PER_NODE  ranks on each node (one for each GPU)
#   MASTER_ADDR    one of the nodes, by a name that all can reach; needed for more than one node
#   MASTER_PORT    a free port on that node (29500)
#   JOB_ID         tells this job from others that use the same address (msa-dist)
#   MAX_RESTARTS   failures to survive (3)
#   PYTHON         the interpreter that has msa-dist (python)
set -euo pipefail

nodes=${NODES:-1}
if (($# == 0)); then
    echo "usage: $0 COMMAND [ARGUMENT ...], for instance: $0 train --config RECIPE.yaml" >&2
    exit 2
fi
if [[ $nodes != 1 && -z ${MASTER_ADDR:-} ]]; then
    echo "$0: NODES is $nodes, so set MASTER_ADDR to the name of one of them" >&2
    exit 2
fi

# By default restarted ranks meet in the launcher's store, where they can read their predecessors' addresses.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# Seconds that the trainer gets after a SIGTERM to finish its step and save; torchrun's own 30 are too few.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}

# With exec, a SIGTERM reaches torchrun, which passes it on to the ranks.
# torchrun reads their arguments as templates, in which $$ stands for $.
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="$nodes" \
    --nproc-per-node="${GPUS_PER_NODE:-gpu}" \
    --max-restarts="${MAX_RESTARTS:-3}" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="${MASTER_ADDR:-127.0.0.1}:${MASTER_PORT:-29500}" \
    --rdzv-id="${JOB_ID:-msa-dist}" \
    -m msa_dist "${@//\$/\$\$}"
