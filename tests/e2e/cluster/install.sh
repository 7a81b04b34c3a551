# shellcheck shell=bash
# Fetches the cluster's programs into CLUSTER_TOOLS. Nothing is installed on the host.

# need PROGRAM PACKAGE...: pairs of a program and the Debian package that has it.
need() {
    local missing=()
    while (($#)); do
        command -v "$1" >/dev/null || missing+=("$1 (package $2)")
        shift 2
    done
    ((${#missing[@]} == 0)) || die "install these first: ${missing[*]}"
}

install_kubernetes() {
    local client
    client=$(type -P micromamba mamba conda | head -n 1) || true
    [[ $client ]] || die "Kubernetes comes from conda-forge: put micromamba, mamba or conda on PATH"
    rm -rf "$CLUSTER_TOOLS/conda"
    "$client" create -y -q -p "$CLUSTER_TOOLS/conda" --override-channels -c conda-forge \
        etcd runc cni-plugins "kubernetes-"{server,node,client}"=$K8S_VERSION"
}

# unpack DIR PACKAGE...: unpacked, not installed, so the host gains no service.
unpack() (
    local into=$1 deb debs
    shift
    command -v apt-get dpkg-deb >/dev/null ||
        die "containerd and the test images come from Debian packages: use Debian or Ubuntu"
    debs=$(mktemp -d "$CLUSTER_TOOLS/debs.XXXXXX")
    cd "$debs" || exit
    get() { apt-get -qq -o APT::Sandbox::User=root download "$@"; }
    get "$@" 2>/dev/null || { apt-get -qq update && get "$@"; }
    for deb in *.deb; do dpkg-deb -x "$deb" "$into"; done
    rm -r "$debs"
)

cmd_install() (
    need flock util-linux
    mkdir -p "$CLUSTER_TOOLS"
    [[ -O $CLUSTER_TOOLS ]] || die "$CLUSTER_TOOLS belongs to another user: set CLUSTER_TOOLS"
    exec 9>"$CLUSTER_TOOLS/lock"
    flock 9
    if [[ ! -f $CLUSTER_TOOLS/installed ]]; then
        install_kubernetes
        unpack "$CLUSTER_TOOLS/debian" containerd busybox-static
        touch "$CLUSTER_TOOLS/installed"
    fi
    if [[ ! -f $CLUSTER_TOOLS/glibc.installed ]]; then
        unpack "$CLUSTER_TOOLS/glibc" libc6 libc-bin libgcc-s1
        touch "$CLUSTER_TOOLS/glibc.installed"
    fi
)
