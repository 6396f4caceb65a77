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
#   WAIT_SECONDS   how long a node waits for the others to start (1800)
#   LOCAL_CACHE    a folder on the node's own disk, for compiled kernels (one in /tmp)
#   PYTHON         the interpreter that has msa-dist (python)
set -euo pipefail

nodes=${NODES:-1}
python=${PYTHON:-python}
master=${MASTER_ADDR:-127.0.0.1}
port=${MASTER_PORT:-29500}
if (($# == 0)); then
    echo "usage: $0 COMMAND [ARGUMENT ...], for instance: $0 train --config RECIPE.yaml" >&2
    exit 2
fi
if [[ $nodes != 1 && -z ${MASTER_ADDR:-} ]]; then
    echo "$0: NODES is $nodes, so set MASTER_ADDR to the name of one of them" >&2
    exit 2
fi

# Triton's default is the home folder, and ranks that compile into one folder on NFS fail.
cache=${LOCAL_CACHE:-/tmp/msa-dist-$UID}
(umask 077 && mkdir -p "$cache")
if [[ ! -O $cache ]]; then
    echo "$0: $cache belongs to another user: set LOCAL_CACHE to a folder on this node's own disk" >&2
    exit 2
fi
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton}
export TORCH_EXTENSIONS_DIR=${TORCH_EXTENSIONS_DIR:-$cache/extensions}

wait_seconds=${WAIT_SECONDS:-1800}
rendezvous=read_timeout=$wait_seconds,join_timeout=$wait_seconds

# torchrun knows the master by its host name only, and tells the ranks to dial one another's. Both fail when
# MASTER_ADDR is an alias or a second interface. This prints whether it is this node's, and the address of
# the interface that leads to it.
find_route='
import socket, sys
family, kind, _, _, address = socket.getaddrinfo(sys.argv[1], 1, type=socket.SOCK_DGRAM)[0]
with socket.socket(family, kind) as outward, socket.socket(family, kind) as inward:
    outward.connect(address)
    own = outward.getsockname()[0]
    try:
        inward.bind((address[0], 0))
        print("master" if own == address[0] or own.startswith("127.") else "other", own)
    except OSError:
        print("other", own)
'
route=
if [[ $nodes == 1 && -z ${MASTER_ADDR:-} ]]; then
    route="master $master"
elif getent ahosts "$master" >/dev/null; then
    route=$("$python" -c "$find_route" "$master") || true
fi
read -r role own_address <<<"$route"
if [[ -z $role ]]; then
    echo "$0: this node cannot reach $master yet, so torchrun will go by host names" >&2
elif [[ $role == master ]] && exec 9>"$cache/master-$port" && flock -n 9; then
    rendezvous+=,is_host=1 # the lock is for several of these scripts on one machine
else
    rendezvous+=,is_host=0
fi
# A node's own name may lead to a loopback address on that node alone.
[[ $role != master ]] || own_address=$master
own_address=${PET_LOCAL_ADDR:-$own_address}

# By default restarted ranks meet in the launcher's store, where they can read their predecessors' addresses.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# Seconds that the trainer gets after a SIGTERM to finish its step and save. torch 2.12 and later read this;
# 2.11 kills the ranks after 30 s, so there send the signal to one rank, and not to this script.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}

# With exec, a SIGTERM reaches torchrun, which passes it on to the ranks.
# torchrun reads their arguments as templates, in which $$ stands for $.
exec "$python" -m torch.distributed.run \
    --nnodes="$nodes" \
    --nproc-per-node="${GPUS_PER_NODE:-gpu}" \
    --max-restarts="${MAX_RESTARTS:-3}" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$master:$port" \
    --rdzv-id="${JOB_ID:-msa-dist}" \
    --rdzv-conf="$rendezvous" \
    ${own_address:+"--local-addr=$own_address"} \
    -m msa_dist "${@//\$/\$\$}"
