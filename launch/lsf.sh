#!/bin/bash
# Trains until run.time_limit, which must be shorter than the run limit. Submit it again to resume.
# `pretrain submit` writes the same script. Replace `demo` with your config, and then run:
#
#   bsub <launch/lsf.sh
#
#BSUB -J pretrain
#BSUB -n 64
#BSUB -R "span[ptile=32]"
#BSUB -gpu "num=8:j_exclusive=yes"
#BSUB -W 24:00
#BSUB -o lsf-%J.out
set -e

directory=${LS_SUBCWD:-$PWD}
python=${PYTHON:-.venv/bin/python}
(($#)) || set -- demo run.time_limit=23.8h
arguments=("$@")

set_up() {
  : # Put set-up commands here, such as `module load cuda`, or `export NCCL_SOCKET_IFNAME=ib0`.
}

ranks_per_node=8
# LSF lists each host with its number of cores: "first 32 second 32".
mapfile -t hosts < <(awk '{ for (i = 1; i < NF; i += 2) if (!seen[$i]++) print $i }' <<<"${LSB_MCPU_HOSTS:?}")

address=${MASTER_ADDR:-${hosts[0]}}
port=${MASTER_PORT:-$((20000 + RANDOM % 10000))}

# This runs on each node, and starts its ranks. $1 is the node's rank.
train() {
  set -e
  cd "$directory"
  set_up
  export MASTER_ADDR=$address MASTER_PORT=$port RANK=$1 WORLD_SIZE=${#hosts[@]}
  exec "$python" -m framework run "${arguments[@]}" --nproc "$ranks_per_node"
}

definitions() {
  declare -p address port hosts ranks_per_node directory python arguments "${!PRETRAIN_GPUS@}"
  declare -f
}

# The script that a node's shell reads. The environment goes through a pipe, so no file or command line holds a secret.
# The pipe then stays open, and when it closes the node saves and exits.
node_script() {
  unset "${!SSH_@}" "${!XDG_SESSION_@}" XDG_RUNTIME_DIR HOSTNAME TMPDIR CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES
  export -p
  definitions
  echo "{ cat; kill \$\$; } <&0 &>/dev/null & train $1 </dev/null"
  cat <&3
}

start() {
  local node=$1 host=${hosts[$1]}
  trap : INT TERM USR1 USR2 # Wait for the node's save, even when a signal goes to every process.
  if [[ $host == localhost || ${host%%.*} == "$(hostname -s)" ]]; then
    bash -s < <(node_script "$node")
  elif command -v blaunch >/dev/null; then
    blaunch "$host" bash -s < <(node_script "$node")
  else
    trap '' INT TERM USR1 USR2 # ssh must survive the signal too, since it carries the node's output.
    ssh -T -o BatchMode=yes "$host" bash -s < <(node_script "$node")
  fi
}

# Every pipe closes when this process ends: on a signal, when a node fails, or when this script is killed.
exec 3< <(exec tail --pid=$$ -f /dev/null)
pipe_holder=$!
trap 'kill $pipe_holder 2>/dev/null || true' EXIT HUP INT TERM USR1 USR2

nodes=()
for node in "${!hosts[@]}"; do
  start "$node" || {
    status=$?
    echo "error: ${hosts[node]} ended with status $status" >&2
    kill $pipe_holder 2>/dev/null || true
    exit $status
  } &
  nodes+=($!)
done

# Status 2 means a mistake in the config, and takes precedence over the failures that follow from it.
set +e
worst=0
for pid in "${nodes[@]}"; do
  while wait "$pid"; status=$?; kill -0 "$pid" 2>/dev/null; do :; done # A signal interrupts `wait`.
  if ((status == 2)); then worst=2; elif ((status && !worst)); then worst=1; fi
done
((worst == 0)) || exit $worst
