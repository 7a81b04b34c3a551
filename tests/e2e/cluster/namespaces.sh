# shellcheck shell=bash
# The namespaces and cgroups that keep a cluster apart from the host and from other clusters.

unified() { [[ $(stat -fc %T /sys/fs/cgroup) == cgroup2fs ]]; }

make_cgroups() {
    if unified; then make_v2_cgroup "k8s-test-$$"; else make_v1_cgroups "k8s-test-$$"; fi
}

# One new cgroup per hierarchy, below the caller's own so that its limits still apply.
make_v1_cgroups() {
    local controllers path dir
    while IFS=: read -r _ controllers path; do
        controllers=${controllers#name=}
        dir=/sys/fs/cgroup/${controllers:-unified}
        [[ -d $dir ]] || continue
        dir=$dir${path%/}/$1
        mkdir "$dir"
        echo "$dir" >>"$D/cgroups"
        if [[ $controllers == *cpuset* ]]; then
            cat "$dir/../cpuset.cpus" >"$dir/cpuset.cpus"
            cat "$dir/../cpuset.mems" >"$dir/cpuset.mems"
        fi
    done </proc/self/cgroup
}

# A v2 cgroup that holds processes cannot hand controllers down, so ours goes below the
# nearest ancestor that already does. We enable nothing in the host's cgroups.
make_v2_cgroup() {
    local dir
    dir=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
    dir=${dir%/}
    until (($(tr ' ' '\n' <"$dir/cgroup.subtree_control" | grep -cxE 'cpu|memory|pids') == 3)); do
        [[ $dir != /sys/fs/cgroup ]] || die "no cgroup above this one hands down cpu, memory and pids;" \
            "try: systemd-run --scope -p Delegate=yes make e2e"
        dir=${dir%/*}
    done
    mkdir "$dir/$1"
    echo "$dir/$1" >>"$D/cgroups"
}

join_cgroups() {
    local dir
    while read -r dir; do
        [[ ! -d $dir/node ]] || dir=$dir/node
        echo "$BASHPID" >"$dir/cgroup.procs"
    done <"$D/cgroups"
}

# Under v2, empties our top cgroup into a leaf, so that the kubelet's get the controllers.
# It runs outside the namespaces, from where `unshare` itself can be moved too.
delegate_controllers() {
    unified || return 0
    local top pid
    top=$(<"$D/cgroups")
    mkdir -p "$top/node"
    while read -r pid; do echo "$pid" >"$top/node/cgroup.procs" || true; done <<<"$(<"$top/cgroup.procs")"
    sed 's/[^ ]\+/+&/g' "$top/cgroup.controllers" >"$top/cgroup.subtree_control"
}

# Device nodes and links made on the node must not appear in the host's /dev.
mount_private_dev() {
    mkdir "$D/dev"
    mount -t tmpfs -o mode=755 tmpfs "$D/dev"
    cp -a /dev/{null,zero,full,random,urandom,tty,kmsg,fd,stdin,stdout,stderr} "$D/dev/"
    mkdir "$D/dev/"{pts,shm}
    mount -t devpts -o newinstance,ptmxmode=666 devpts "$D/dev/pts"
    mount -t tmpfs tmpfs "$D/dev/shm"
    ln -s pts/ptmx "$D/dev/ptmx"
    mount --move "$D/dev" /dev
}

remove_cgroups() {
    local dir
    [[ -f $D/cgroups ]] || return 0
    while read -r dir; do
        [[ ! -d $dir ]] || find "$dir" -depth -type d -exec rmdir {} + || return 1
    done <"$D/cgroups"
}

# identity PID: pid and start time, so that a recycled pid is never taken for ours.
identity() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk -v p="$1" '$1 != "Z" {print p, $20}'; }

# alive FILE: is the process whose identity FILE holds still running?
alive() { [[ -s $1 && $(identity "$(cut -d' ' -f1 "$1")") == "$(<"$1")" ]]; }
gone() { ! alive "$1"; }

# Process 1 of the namespaces. When it dies, the kernel ends every other process
# in them, and their mounts and network devices vanish.
cmd_init() {
    [[ $$ == 1 ]] || die "_init is internal"
    local stat type target options dir key cgroups
    read -ra stat </proc/self/stat # still the host's /proc, so the host's pid
    echo "${stat[0]} ${stat[21]}" >"$D/init.id"
    mount -t proc proc /proc

    # Mounted afresh, the cgroup hierarchies show only the part that is ours.
    cgroups=$(findmnt -rn -t cgroup,cgroup2 -o FSTYPE,TARGET,FS-OPTIONS)
    umount -l /sys
    mount -t sysfs sysfs /sys
    [[ $cgroups == *"cgroup2 /sys/fs/cgroup "* ]] || mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r type target options; do
        mkdir -p "$target"
        mount -t "$type" -o "$options" "$type" "$target"
    done <<<"$cgroups"
    mount_private_dev

    # The kubelet sets these machine-wide values unless they already match.
    for key in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        dir=$D/sysctl/$(dirname "$key")
        mkdir -p "$dir"
        echo "${key#*=}" >"$D/sysctl/${key%=*}"
        mount --bind "$D/sysctl/${key%=*}" "/proc/sys/${key%=*}"
    done

    # Writes to the node's system directories land in the state directory.
    mount -t tmpfs -o mode=755 tmpfs /run
    for dir in /etc /var/lib /var/log /usr/libexec; do
        mkdir -p "$D/overlay$dir/"{upper,work}
        mount -t overlay overlay "$dir" \
            -o "lowerdir=$dir,upperdir=$D/overlay$dir/upper,workdir=$D/overlay$dir/work"
    done
    for dir in kubelet containerd; do
        mkdir -p "$D/$dir" "/var/lib/$dir"
        mount --bind "$D/$dir" "/var/lib/$dir"
    done
    mount --make-rshared / # made private by unshare first, so nothing reaches the host

    hostname "$NODE"
    rm -f /etc/hosts /etc/resolv.conf # in the overlay: name lookups stay on loopback
    printf '127.0.0.1 localhost\n%s %s\n' "$NODE_IP" "$NODE" >/etc/hosts
    echo "nameserver 127.0.0.1" >/etc/resolv.conf
    ip link set lo up
    ip address add "$NODE_IP/32" dev lo
    ip address add "$API_IP/32" dev lo
    touch "$D/init.ready"
    while :; do sleep 3600 & wait || true; done # waiting reaps orphans
}

cmd_run() {
    (($#)) || die "run needs a command"
    export KUBECONFIG=$D/etc/admin.kubeconfig KUBECACHEDIR=$D/kubectl-cache
    export PATH=$D/bin:$PATH no_proxy='*' NO_PROXY='*'
    export AWS_EC2_METADATA_DISABLED=true # or the 1.17 kubelet looks for a cloud at start
    [[ ${CLUSTER_INSIDE:-} == "$D" ]] && exec "$@"
    alive "$D/init.id" || die "no cluster is up in $D"
    join_cgroups
    # nsenter forks and forwards no signal; pdeathsig ends CMD when nsenter is killed.
    # shellcheck disable=SC2016 # the inner shell expands these
    CLUSTER_INSIDE=$D exec nsenter -t "$(cut -d' ' -f1 "$D/init.id")" -m -n -p -u -i -C \
        setpriv --pdeathsig TERM sh -c 'cd "$0" && exec "$@"' "$PWD" "$@"
}

# Repeats this invocation inside the namespaces, unless it is there already.
go_inside() { [[ ${CLUSTER_INSIDE:-} == "$D" ]] || cmd_run "$SELF" "$@"; }
