"""That refusing a file past a limit is cheap, and that cost below the limits is linear."""

from benchmarks.measuring import Bench, Row, at_most, tool

_PAST_A_LIMIT = {
    "pickle-size": "a pickle of 514 MiB",
    "pickle-stack": "20 million stacked objects",
    "header-size": "a header of 128 MiB",
    "nesting": "20 million levels of nesting",
    "zip-entries": "1.1 million ZIP entries",
    "zip-views": "1.1 million tensors in a ZIP",
    "legacy-views": "1.1 million tensors in a legacy file",
    "header-entries": "1.1 million tensors in safetensors",
    "inflation": "1000-fold inflation",
    "expansion": "a view that expands to 4 TiB",
}


def refusals(bench: Bench) -> list[Row]:
    rows = []
    for name, what in _PAST_A_LIMIT.items():
        bench.need(f"limit-{name}")
        (found,) = bench.race(tool(f"convert limit-{name} out.safetensors", 2), runs=1)
        met = found.seconds < 2 and found.mib < 256
        rows.append(
            (
                f"Refusing {what}",
                f"{found.seconds:.2f} s; {found.mib:.0f} MiB",
                "< 2 s; < 256 MiB",
                met,
            )
        )
    return rows


def scaling(bench: Bench) -> list[Row]:
    """Ten times the input may take fifteen times as long, as caches stop helping."""
    bench.need("a.pth", "ten.pth", "many.pth", "many-more.pth")
    large = bench.race(tool("fix ten.pth -o out"), tool("fix a.pth -o out"), runs=3)
    many = bench.race(tool("fix many-more.pth -o out"), tool("fix many.pth -o out"), runs=3)
    return [
        at_most("`fix`, 10 GiB", *large, "1 GiB", 15, mib=64),
        at_most("`fix`, 500,000 tensors", *many, "50,000", 15),
    ]


def transposed(bench: Bench) -> list[Row]:
    """A matrix that is stored by columns, alone or beside one that is stored by rows."""
    bench.need("turned.pth", "turned-other.pth", "turned-ten.pth", "turned-ten-other.pth")
    rows = []
    for command, rest, inputs, exit_code in (
        ("convert", "out.safetensors", 1, 0),
        ("diff", "{}-other.pth", 2, 1),
        ("average", "{}-other.pth -o out", 2, 0),
    ):
        lines = (f"{command} {name}.pth {rest.format(name)}" for name in ("turned-ten", "turned"))
        large, small = bench.race(*(tool(line, exit_code) for line in lines), runs=3)
        # The other input is read once, and the rest is the transposed one's doing.
        times = small.bytes_read / (bench.folder / "turned.pth").stat().st_size - (inputs - 1)
        work = f"`{command}`, a transposed matrix of"
        rows.append((f"{work} 250 MiB", f"read {times:.1f} times", "<= 4", times <= 4))
        rows.append(at_most(f"{work} 2.5 GiB", large, small, "250 MiB", 15, mib=128))
    return rows


def globs(bench: Bench) -> list[Row]:
    bench.need("experts.pth")
    dropped = (f"layers.{layer}.experts.{n}.*" for layer in range(30) for n in range(78, 128))
    command = "fix experts.pth -o out"
    many, none = bench.race(tool(" --exclude ".join([command, *dropped])), tool(command))
    return [at_most("`fix` of 11,520 keys with 1,500 globs", many, none, "none", 2)]
