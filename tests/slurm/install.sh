#!/bin/bash
# Installs what cluster.sh needs and this machine lacks.
set -euo pipefail
export PATH=$PATH:/usr/sbin
hash slurmctld slurmd srun munged ip script 2>/dev/null && exit
apt-get update -qq
# Of slurm-wlm, only the parts that one node needs.
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    slurmctld slurmd slurm-client munge iproute2 bsdutils >/dev/null
