# Shared by the set-up scripts, which run from the top of the checkout.

tools=$PWD/.tools
PATH=$PATH:$tools/bin:/usr/sbin:/sbin

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        die "this needs root, and there is no sudo: $*"
    fi
}

apt_update() {
    have apt-get || die "set-up needs Debian or Ubuntu; docs/testing.md lists what to install elsewhere"
    [ -n "${apt_updated:-}" ] || as_root apt-get update -qq
    apt_updated=yes
}

# Install the packages that are missing. None of them may bring a service: see apt_unpack.
apt_install() {
    local package missing=()
    for package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing ${missing[*]}"
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# apt_unpack DIR PACKAGE...: the packages' files alone, so that no service starts and no boot loader changes.
apt_unpack() {
    local into=$1 downloads package
    shift
    echo "Unpacking $* into ${into#"$PWD"/}"
    apt_update
    mkdir -p "$into"
    downloads=$(mktemp -d)
    chmod 777 "$downloads" # apt downloads as a user of its own
    (cd "$downloads" && apt-get download -qq "$@")
    for package in "$downloads"/*.deb; do
        dpkg-deb --extract "$package" "$into"
    done
    rm -r "$downloads"
}
