#!/bin/bash
# Trains until run.time_limit, which must be shorter than the walltime. Submit it again to resume.
# `pretrain submit` writes the same script. Replace `demo` with your config, and then run:
#
#   qsub launch/pbs.sh
#
#PBS -N pretrain
#PBS -l select=2:ncpus=32:mpiprocs=8:ngpus=8
#PBS -l place=scatter
#PBS -l walltime=24:00:00
#PBS -S /bin/bash
#PBS -j oe
set -e

directory=${PBS_O_WORKDIR:-$PWD}
python=${PYTHON:-.venv/bin/python}
(($#)) || set -- demo run.time_limit=23.8h
arguments=("$@")

set_up() {
  : # Put set-up commands here, such as `module load cuda`, or `export NCCL_SOCKET_IFNAME=ib0`.
}

# A host has as many ranks as its lines have slots. A line without `slots=N` has one.
mapfile -t counted < <(awk '
  { sub(/#.*/, ""); sub(/\r$/, "") }
  NF { if (!($1 in slots)) order[n++] = $1; slots[$1] += sub(/.*[ \t]slots=/, $1 " ") ? $2 : 1 }
  END { for (i = 0; i < n; i++) print order[i], slots[order[i]] }' <"$PBS_NODEFILE")
hosts=("${counted[@]% *}")
ranks_per_node=$(printf '%s\n' "${counted[@]#* }" | sort -u)
if [[ ! $ranks_per_node =~ ^[1-9][0-9]*$ ]]; then
  echo "error: $PBS_NODEFILE must list hosts that all have the same number of slots" >&2
  exit 2
fi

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
  elif command -v pbsdsh >/dev/null; then
    # pbsdsh selects a node by its line in the node file, forwards no input, and reports a failure only as text.
    local line output
    line=$(awk -v host="$host" '$1 == host { print NR - 1; exit }' <"$PBS_NODEFILE")
    output=$(pbsdsh -n "$line" -- /bin/bash -lc "$(definitions); train $node" 2>&1) || output+=" exit status $?"
    [[ -z $output ]] || echo "$output" >&2
    # With status 0 it may still report that the task failed, or that it never started: "spawn failed", or "error 15010".
    if grep -qiE 'exit status [0-9x]*[1-9]|spawn failed|^pbsdsh:.*(error|fail)|on spawn' <<<"$output"; then
      return 1
    fi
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
