# Sourced by the other scripts. `require PROGRAM[:PACKAGE]...` installs the programs that are
# missing on Debian and Ubuntu, and names them elsewhere.

have() {
    case $1 in
        # Debian keeps PostgreSQL's server programs off the PATH.
        initdb) command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' ;;
        pgbouncer) command -v pgbouncer || command -v /usr/sbin/pgbouncer ;;
        # A library, which MariaDB loads.
        galera) compgen -G '/usr/lib*/galera*/libgalera_smm.so' ;;
        chromium) [[ -n ${CHROMIUM:-} ]] || command -v chromium{-headless-shell,,-browser} google-chrome ;;
        # Debian's Python cannot make an environment without this module.
        venv) python3 -c 'import ensurepip' 2>/dev/null ;;
        *) command -v "$1" ;;
    esac >/dev/null
}

require() {
    local wanted missing=() as_root=()
    for wanted in "$@"; do
        have "${wanted%%:*}" || missing+=("${wanted##*:}")
    done
    ((${#missing[@]})) || return 0

    ((EUID == 0)) || as_root=(sudo)
    if ! have apt-get || ! have "${as_root[0]:-env}"; then
        echo "Install these, then run this again: ${missing[*]}" >&2
        exit 1
    fi
    echo "Installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
}
