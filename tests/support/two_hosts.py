"""Runs a command as each rank of two hosts, which are network namespaces joined by one link."""

import os
from pathlib import Path

from tests.support.ranks import ROOT, run_command
from tests.support.slow_link import skip_without_namespaces

_HOSTS = """
set -e
per_host=$1; shift
export WORLD_SIZE=$((2 * per_host)) LOCAL_WORLD_SIZE=$per_host MASTER_ADDR=10.0.0.1 MASTER_PORT=2950
host() {
  number=$1; shift
  until ip link show wire$number >/dev/null 2>&1; do sleep 0.1; done
  ip link set lo up && ip address add 10.0.0.$((number + 1))/24 dev wire$number
  ip link set wire$number mtu 9000 up
  for ((place = 0; place < LOCAL_WORLD_SIZE; place++)); do
    rank=$((number * LOCAL_WORLD_SIZE + place))
    RANK=$rank LOCAL_RANK=$place GLOO_SOCKET_IFNAME=wire$number "$@" & ranks+=($!)
  done
  for each in "${ranks[@]}"; do wait $each || exit; done
}
export -f host
unshare -n bash -c 'host 1 "$@"' - "$@" & second=$!
until [[ $(readlink /proc/$second/ns/net) != $(readlink /proc/$$/ns/net) ]]; do sleep 0.1; done
ip link add wire0 type veth peer name wire1 netns $second
(host 0 "$@")
wait $second
"""


def run_on_two_hosts(ranks_per_host, *command, env=None, **options):
    skip_without_namespaces()
    env = {
        **{"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "PYTHONPATH": str(ROOT)},
        **{"OMP_NUM_THREADS": "1", **(env or {})},
    }
    start = "unshare", "-rn", "bash", "-c", _HOSTS, "-", ranks_per_host
    return run_command(*start, *command, env=env, **options)


def bytes_on_link():
    """In both directions, with all headers. For a rank of such a job."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    [fields] = (line.partition(":")[2].split() for line in lines if "wire" in line)
    return int(fields[0]) + int(fields[8])
