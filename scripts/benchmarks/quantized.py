"""`--dequantize` beside the libraries' own routes, at 1 GiB of output.

As a script it makes an input, or runs a rival. GPTQ's rival needs `gptqmodel` and `optimum`.
"""

import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.measuring import Bench, Row


def rows(bench: "Bench") -> list["Row"]:
    from benchmarks.measuring import Contestant, faster, tool

    bench.need("lora", maker="trainer_inputs.py")
    bench.need("nf4", "gptq", maker="quantized.py")
    found = []
    for name in ("nf4", "gptq"):
        for adapter, least in (([], 2), (["lora/adapter"], 3)):
            flags = " ".join(["--dequantize", *["--lora"] * len(adapter), *adapter])
            ours, rival = bench.race(
                tool(f"convert {name} out/ {flags}"),
                Contestant([sys.executable, __file__, "rival", name, *adapter]),
            )
            work = f"`--dequantize` of {name.upper()}" + ", with `--lora`" * len(adapter)
            found.append(faster(work, ours, rival, "the libraries", least, mib=256))
    return found


def nf4() -> None:
    import transformers

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    transformers.AutoModelForCausalLM.from_pretrained(
        "lora/base", quantization_config=settings, device_map="cpu"
    ).save_pretrained("nf4")


def gptq() -> None:
    """Random codes in groups of 128, which cost what real ones do."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    state = {key: one.half() for key, one in load_file("lora/base/model.safetensors").items()}
    for name in [key.removesuffix(".weight") for key in state if key.endswith("proj.weight")]:
        outputs, inputs = state.pop(f"{name}.weight").shape
        for part, shape in (
            ("qweight", (inputs // 8, outputs)),
            ("qzeros", (inputs // 128, outputs // 8)),
        ):
            state[f"{name}.{part}"] = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
        state[f"{name}.scales"] = (torch.rand(inputs // 128, outputs) / 200 + 0.002).half()
        state[f"{name}.g_idx"] = torch.arange(inputs, dtype=torch.int32) // 128
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
    config = transformers.AutoConfig.from_pretrained("lora/base", dtype="float16")
    config.quantization_config = settings | {"checkpoint_format": "gptq", "desc_act": False}
    config.save_pretrained("gptq")
    save_file(state, "gptq/model.safetensors", {"format": "pt"})


def rival(name: str, adapter: str | None = None) -> None:
    import transformers

    if name == "nf4":
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, device_map="cpu"
        ).dequantize()
    else:
        import torch
        from gptqmodel.utils.model_dequant import dequantize_model

        plain = "out-plain" if adapter else "out"
        dequantize_model(Path(name), Path(plain), target_dtype=torch.float16, device="cpu")
        model = adapter and transformers.AutoModelForCausalLM.from_pretrained(plain)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    if model:
        model.save_pretrained("out")
    os.sync()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "rival":
        rival(*sys.argv[2:])
    else:
        for wanted in sys.argv[1:]:
            {"nf4": nf4, "gptq": gptq}[wanted]()
