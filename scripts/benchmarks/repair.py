"""The targets for recipes, folding and advice."""

from benchmarks import releases
from benchmarks.files import COPY, SCRIPT
from benchmarks.measuring import Bench, Row, at_most, faster, script, shell, tool
from benchmarks.startup import beside_the_release


def transforms(bench: Bench) -> list[Row]:
    bench.need("qkv.pth", "qkv.toml", "normed.pth")
    fused, copy, rival = bench.race(
        tool("fix qkv.pth --recipe qkv.toml -o out"),
        shell("cp qkv.pth out && sync out"),
        script("fuse qkv.pth out"),
    )
    folded = bench.race(tool("fix normed.pth --fold -o out"), script("fold normed.pth out"))
    work = "A recipe that fuses q, k and v, 1 GiB"
    return [
        at_most(work, fused, copy, COPY, 1.3, mib=128),
        faster(work, fused, rival, SCRIPT, 1),
        faster("`--fold` of weight norm, 1 GiB", *folded, SCRIPT, 2, mib=128),
    ]


def folding(bench: Bench) -> list[Row]:
    bench.need("batchnorm.pth", "batchnorm.toml")
    ours, copy = bench.race(
        tool("fix batchnorm.pth --recipe batchnorm.toml -o out"),
        shell("cp batchnorm.pth out && sync out"),
    )
    return [at_most("A recipe that folds BatchNorms, 1 GiB", ours, copy, COPY, 1.5, mib=128)]


def advice(bench: Bench) -> list[Row]:
    bench.need("many.pth", "many-renamed.pth", "many-shifted.pth")
    rows: list[Row] = []
    for what, name, arguments in (
        ("renamed keys, by values", "many-renamed.pth", "diff many.pth {}"),
        ("renamed keys, by names", "many-renamed.pth", "diff many.pth --like {}"),
        ("shifted keys, by names", "many-shifted.pth", "diff many.pth --like {}"),
    ):
        command = arguments.format(name)
        work, pair = (
            f"Advice for 50,000 {what}",
            beside_the_release(bench, releases.FIRST, command, 1),
        )
        if rows:
            ours, old = bench.race(*pair)
        else:  # a script gives no advice, so once is enough
            ours, old, rival = bench.race(*pair, script(f"diff many.pth {name}"))
            rows.append(faster(work, ours, rival, SCRIPT, 1))
        rows.append(at_most(work, ours, old, "version 0.1.0", 1.0))
    return rows
