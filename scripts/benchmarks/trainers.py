"""The targets for trainers' folders, beside the vendors' own code. Needs deepspeed and peft."""

import shlex

from benchmarks.measuring import Bench, Row, at_most, faster, script, shell, tool

MAKER, GIB = "trainer_inputs.py", 1 << 30


def zero(bench: Bench) -> list[Row]:
    bench.need("plain.pth")
    rows = []
    for stage in (2, 3):
        bench.need(name := f"zero{stage}", maker=MAKER)
        ours, copy = bench.race(tool(f"convert {name} out/"), shell("cp plain.pth out && sync out"))
        rows.append(at_most(f"ZeRO-{stage} to a folder", ours, copy, "cp + sync", 1.2, mib=128))
        read = ours.bytes_read / GIB
        rows.append(("Its reading", f"{read:.2f}x the weights' bytes", "<= 1.1x", read <= 1.1))
    return rows


def ranks(bench: Bench) -> list[Row]:
    bench.need("plain.pth")
    bench.need("ranks-8", "ranks-64", "ranks-512", maker=MAKER)
    copy = shell("cp plain.pth out && sync out")
    eight = bench.race(tool("convert ranks-8 out.safetensors"), copy)
    commands = (tool(f"convert ranks-{count} out.safetensors").command for count in (512, 64))
    many = bench.race(*(shell(f"ulimit -n 64 && exec {shlex.join(one)}") for one in commands))
    return [
        at_most("DTensor files of 8 ranks", *eight, "cp + sync", 1.5, mib=128),
        at_most("512 ranks, with 64 file descriptors", *many, "64 ranks", 10),
    ]


def lora(bench: Bench) -> list[Row]:
    bench.need("lora", maker=MAKER)
    ours, rival = bench.race(
        tool("convert lora/base out/ --lora lora/adapter"),
        script("merge lora/base lora/adapter out"),
    )
    return [faster("`--lora` on every Linear, bfloat16", ours, rival, "peft", 3, mib=256)]


def meta(bench: Bench) -> list[Row]:
    bench.need("plain.pth")
    jobs = (script(f"fill {who} plain.pth", times_itself=True) for who in ("ours", "stock", "none"))
    ours, rival, idle = bench.race(*jobs)
    growth = (ours.mib - idle.mib) / 1024
    return [
        at_most("`load_into` a meta model", ours, rival, "torch.load and assign=True", 0.7),
        ("Its memory", f"grows by {growth:.2f}x the model's size", "<= 1.1x", growth <= 1.1),
    ]
