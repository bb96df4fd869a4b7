"""The speed and memory targets for work on files."""

from benchmarks.measuring import Bench, Row, at_most, faster, script, shell, tool

COPY, SCRIPT = "cp + sync", "the script"


def fix(bench: Bench) -> list[Row]:
    bench.need("a.pth", "one.pth")
    rows = []
    for name, what in (("a.pth", "1 GiB"), ("one.pth", "one tensor of 1 GiB")):
        ours, copy = bench.race(tool(f"fix {name} -o out"), shell(f"cp {name} out && sync out"))
        rows.append(at_most(f"`fix`, {what}", ours, copy, COPY, 1.2, mib=64))
    ours, rival = bench.race(tool("inspect a.pth"), script("fix a.pth out"))
    return [*rows, faster("`inspect`, 1 GiB", ours, rival, SCRIPT, 10)]


def many(bench: Bench) -> list[Row]:
    bench.need("many.pth", "many-other.pth", "many-renamed.pth")
    inspected, fixed, rival = bench.race(
        tool("inspect many.pth"), tool("fix many.pth -o out"), script("fix many.pth out")
    )
    rows = [
        faster("`inspect`, 50,000 tensors", inspected, rival, SCRIPT, 5),
        faster("`fix`, 50,000 tensors", fixed, rival, SCRIPT, 4),
    ]
    for name, what in (("many-other.pth", "all differ"), ("many-renamed.pth", "all renamed")):
        ours, rival = bench.race(tool(f"diff many.pth {name}", 1), script(f"diff many.pth {name}"))
        rows.append(faster(f"`diff`, 50,000 tensors, {what}", ours, rival, SCRIPT, 4))
    return rows


def load(bench: Bench) -> list[Row]:
    bench.need("plain.pth")
    rows = []
    for job, stock in (("load", "torch.load"), ("load_into", "torch.load + load_state_dict")):
        contestants = (
            script(f"{job} {who} plain.pth", times_itself=True) for who in ("ours", "stock")
        )
        ours, rival = bench.race(*contestants)
        rows.append(at_most(f"`{job}`, 1 GiB", ours, rival, stock, 1.1))
    ratio = ours.mib / rival.mib
    found = f"{ratio:.2f}x their memory ({ours.mib:.0f} MiB, {rival.mib:.0f} MiB)"
    return [*rows, ("`load_into`, 1 GiB", found, "<= 1.1x", ratio <= 1.1)]


def diff(bench: Bench) -> list[Row]:
    bench.need("a.pth", "b.pth", "a-copy.pth")
    differing = bench.race(tool("diff a.pth b.pth", 1), script("diff a.pth b.pth"))
    equal = bench.race(tool("diff a.pth a-copy.pth"), shell("cmp a.pth a-copy.pth"))
    return [
        faster("`diff`, 1 GiB each, all differ", *differing, SCRIPT, 3, mib=128),
        at_most("`diff`, 1 GiB each, equal", *equal, "cmp", 2),
    ]


def convert(bench: Bench) -> list[Row]:
    inputs = "a.pth b.pth c.pth d.pth"
    bench.need(*inputs.split(), "dcp")
    safe = "convert a.pth out.safetensors"
    plain = bench.race(tool(safe), shell("cp a.pth out && sync out"))
    cast = bench.race(tool(f"{safe} --dtype bfloat16"), script("bfloat16 a.pth out"))
    gathered = bench.race(tool("convert dcp out"), script("dcp dcp out"))
    averaged = bench.race(tool(f"average {inputs} -o out"), script(f"average out {inputs}"))
    return [
        at_most("`convert`, 1 GiB to safetensors", *plain, COPY, 1.2, mib=64),
        faster("The same, to bfloat16", *cast, SCRIPT, 2, mib=128),
        faster("`convert`, DCP of 1 GiB", *gathered, "dcp_to_torch_save", 2, mib=256),
        faster("`average`, 4 x 1 GiB", *averaged, SCRIPT, 1.5, mib=256),
    ]
