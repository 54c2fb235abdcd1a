#!/bin/bash
# Runs a command on the first of N pretend hosts, between which MPI must use TCP.
#
#   [SLOTS=2] [RATE=100mbit] [CORES="0 1"] [OWN=DIR] tests/hosts.sh N COMMAND...
#
# Each host is a network and UTS namespace with one link, eth0, to a private bridge; nothing leads
# outside. It needs root, and removes all that it made when it ends.
#
# SLOTS is the number of ranks per host. RATE limits each link in both directions, in kbit, mbit or
# gbit; of a list such as "1gbit 100mbit", host i takes entry i, or else the last. Host i runs on
# entry i of CORES, if that has one. Files are shared, except that host i (from 2) sees the folder
# DIR.i in place of DIR. A limited link adds no latency, and after a pause lets through one frame
# and 60 microseconds of data at once.
#
# COMMAND finds the host file in HOSTS_FILE, and "$HOSTS_ENTER 10.77.0.i WORDS..." runs on host i.
# That is the namespace ${HOSTS_NS}h$i, whose bridge port is p$i in the namespace ${HOSTS_NS}sw.
#
# A launcher's login to a host hangs while that port is off the bridge. The file
# $HOSTS_LOGINS/10.77.0.i may give a word for each of the next logins, of which the last stays:
# "works", "dawdles" (for 3 s), "refuses" or "hangs".
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]?$ ]]; then
    echo "usage: $0 N COMMAND..., with N from 1 to 99" >&2
    exit 2
fi
count=$1
shift
read -ra rates <<<"${RATE:-}"
for rate in "${rates[@]}"; do
    if [[ ! $rate =~ ^[1-9][0-9]*[kmg]bit$ ]]; then
        echo "$0: RATE has $rate, where a rate such as 100mbit belongs" >&2
        exit 2
    fi
done

export HOSTS_NS=meshc$$
switch=${HOSTS_NS}sw
folder=$(mktemp -d)
namespaces=()
slots_mark=' slots='
[[ $(mpirun --version) != *HYDRA* ]] || slots_mark=:

# shellcheck disable=SC2317 # The trap calls it.
clean_up() {
    set +e
    for namespace in "${namespaces[@]}"; do
        ip netns pids "$namespace" | xargs -r kill -9 2>/dev/null
        ip netns delete "$namespace"
    done
    rm -rf "$folder"
}
trap clean_up EXIT
trap 'exit 143' INT TERM

add_namespace() {
    ip netns add "$1"
    namespaces+=("$1")
}

# limit NAMESPACE DEVICE RATE. A wire saves nothing up while it is idle, so the bucket holds only
# one frame, and what passes in the 60 microseconds by which a timer may be late. Larger packets
# would be cut up at a cost in processor time, which a network card would spare the host.
limit() {
    local prefixed=${3%bit} burst
    burst=$((1514 + $(numfmt --from=si "${prefixed^^}") * 60 / 8000000))
    ip -n "$1" link set "$2" gso_max_segs $((burst / 1514 < 40 ? burst / 1514 : 40))
    tc -n "$1" qdisc add dev "$2" root tbf rate "$3" burst $((burst + 86)) latency 50ms
}

add_host() {
    local host=${HOSTS_NS}h$1 address=10.77.0.$1
    add_namespace "$host"
    ip -n "$switch" link add "p$1" type veth peer name eth0 netns "$host"
    ip -n "$switch" link set "p$1" master br0 up
    ip -n "$host" address add "$address/24" dev eth0
    ip -n "$host" link set eth0 up
    ip -n "$host" link set lo up
    if ((${#rates[@]})); then
        local rate=${rates[$1 - 1]:-${rates[-1]}}
        limit "$host" eth0 "$rate"
        # A lone sender cannot exceed the rate, unless its own link is faster.
        ((count == 2 && ${#rates[@]} == 1)) || limit "$switch" "p$1" "$rate"
    fi
    [[ -z ${OWN:-} || $1 == 1 ]] || mkdir -p "$OWN.$1"
    echo "$address$slots_mark${SLOTS:-1}" >>"$folder/hostfile"
    echo "$address $host" >>"$folder/hosts"
}

add_namespace "$switch"
ip -n "$switch" link add br0 type bridge
ip -n "$switch" link set br0 up
printf '127.0.0.1 localhost\n::1 localhost\n' >"$folder/hosts"
for i in $(seq "$count"); do add_host "$i"; done

# enter ADDRESS COMMAND...: a private /etc/hosts keeps name look-ups away from DNS.
cat >"$folder/enter" <<'EOF'
#!/bin/sh
number=${1##*.}
shift
cores=$(echo "${CORES:-}" | awk -v i="$number" '{print $i}')
exec ${cores:+taskset -c "$cores"} ip netns exec "${HOSTS_NS}h$number" unshare --uts sh -ec '
    hostname "${HOSTS_NS}h$1"
    mount --bind "${0%/*}/hosts" /etc/hosts
    [ -z "$OWN" ] || [ "$1" = 1 ] || mount --bind "$OWN.$1" "$OWN"
    shift
    exec "$@"' "$0" "$number" "$@"
EOF
# Launchers call this like ssh: a host, then words for a shell. As with ssh, what it starts is not
# the caller's child, and neither the caller's folder nor the signals of its terminal get across.
cat >"$folder/agent" <<'EOF'
#!/bin/sh
address=$1
shift
logins=${0%/*}/logins/$address now=works later=
[ ! -e "$logins" ] || read -r now later <"$logins"
[ -z "$later" ] || echo "$later" >"$logins"
if [ "$now" = refuses ]; then
    echo "no route to $address" >&2
    exit 255
fi
[ "$now" != dawdles ] || sleep 3
port=$(ip -n "${HOSTS_NS}sw" link show "p${address##*.}") || exit 255
case $now,$port in
hangs,*) exec sleep 600 ;;
*' master br0 '*) ;;
*) exec sleep 600 ;;
esac
cd /
setsid --fork "${0%/*}/enter" "$address" sh -c "$*" | cat
EOF
chmod +x "$folder/enter" "$folder/agent"
mkdir "$folder/logins"

export HOSTS_FILE=$folder/hostfile HOSTS_ENTER=$folder/enter HOSTS_LOGINS=$folder/logins

# Open MPI 4.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_plm_rsh_agent=$folder/agent OMPI_MCA_plm_rsh_no_tree_spawn=1
export OMPI_MCA_orte_default_hostfile=$HOSTS_FILE OMPI_MCA_orte_tmpdir_base=$folder
export OMPI_MCA_oob_tcp_if_include=eth0 OMPI_MCA_btl_tcp_if_include=eth0
# The hosts share their cores, which each would otherwise take for its own.
export OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_rtc=^hwloc
export OMPI_MCA_mpi_yield_when_idle=${OMPI_MCA_mpi_yield_when_idle:-1}

# Open MPI 5.
export PRTE_MCA_plm_ssh_agent=$folder/agent PRTE_MCA_plm_ssh_no_tree_spawn=1
export PRTE_MCA_prte_default_hostfile=$HOSTS_FILE PRTE_MCA_prte_if_include=eth0
export PRTE_MCA_hwloc_default_binding_policy=none

# MPICH. UCX would see that the hosts are one machine, and go through its memory.
export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=$folder/agent
export HYDRA_HOST_FILE=$HOSTS_FILE HYDRA_IFACE=eth0
export UCX_TLS=tcp,self UCX_NET_DEVICES=eth0

# In the background, so that a signal is handled at once.
"$HOSTS_ENTER" 10.77.0.1 "$@" <&0 &
wait $!
