#!/bin/sh
# Runs a command on the first of two hosts, which are namespaces joined by one virtual cable.
# Start it under `unshare --map-root-user --net --uts --pid --fork --mount-proc`, in an empty folder.
# LINK_RATE, such as 1gbit, slows the cable.
set -e
ip link set lo up
hostname 10.77.0.1
mount -t sysfs sysfs /sys # where MPI looks for network devices
# Process ids repeat in here, and MPI names its files by them.
mount -t tmpfs tmpfs /dev/shm
export TMPDIR=/dev/shm
unshare --net --uts --ipc --mount sh -ec \
    'hostname 10.77.0.2; mount -t sysfs sysfs /sys; touch second-is-up; exec sleep 600' &
second=$!
until [ -e second-is-up ]; do kill -0 $second; sleep 0.05; done

ip link add name cable0 type veth peer name cable1 netns $second
ip address add 10.77.0.1/24 dev cable0
ip link set cable0 up
nsenter --target $second --net sh -c \
    'ip link set lo up; ip address add 10.77.0.2/24 dev cable1; ip link set cable1 up'
if [ -n "${LINK_RATE-}" ]; then
    slow="root tbf rate $LINK_RATE burst 256kb latency 50ms"
    tc qdisc add dev cable0 $slow
    nsenter --target $second --net tc qdisc add dev cable1 $slow
fi
# The kernel can take a second to report the carrier, and MPI passes over a device without one.
until ip link show cable0 | grep -q 'state UP' &&
    nsenter --target $second --net ip link show cable1 | grep -q 'state UP'; do sleep 0.05; done

# What mpiexec takes for ssh: options, a host, and a command for that host's shell, in a fresh environment.
mkdir bin
cat >bin/ssh <<END
#!/bin/sh
while [ "\$1" != 10.77.0.2 ]; do shift || exit 255; done
shift
exec nsenter --target $second --net --uts --ipc --mount --wd="$PWD" \\
    env -i PATH="$PATH" HOME="$HOME" TMPDIR=/dev/shm CUDA_VISIBLE_DEVICES=own sh -c "\$*"
END
chmod +x bin/ssh
export PATH="$PWD/bin:$PATH" HYDRA_LAUNCHER=ssh HYDRA_LAUNCHER_EXEC="$PWD/bin/ssh"
export UCX_TLS=tcp,self OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self
echo "both hosts are up"
"$@"
