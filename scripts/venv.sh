# Sourced by the other scripts. `use_venv EXTRAS` makes a virtual environment with the project
# and those extras, and puts it first on PATH.
#
#   PYTHON  the interpreter to make it with   (python3)
#   VENV    where it goes                     (.venv in the checkout)
#   TORCH   the torch to install              (the release that the project is developed on)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_venv() {
    local venv=${VENV:-$root/.venv} torch=${TORCH:-torch==2.13.0}
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH

    local wanted stamp=$venv/.installed-$1
    wanted="$torch $root $(cksum <"$root/pyproject.toml")"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "installing into $venv; the first time takes a few minutes" >&2
        python -m pip install --quiet "$torch"
        python -m pip install --quiet --editable "$root[$1]"
        echo "$wanted" >"$stamp"
    fi
}
