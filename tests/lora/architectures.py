"""A small model of each architecture that transformers registers, and adapters for it."""

import copy
import re

import torch
from torch import nn

from tests.lora.conftest import transformers

WORDS = 61
IDS = torch.tensor([[5, 17, 40, 9, 33, 2], [8, 8, 21, 50, 3, 2]])
TASKS = {  # peft's name for it: the class that builds it, and its registry
    "CAUSAL_LM": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "SEQ_CLS": (
        "AutoModelForSequenceClassification",
        "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    ),
    "SEQ_2_SEQ_LM": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
}
# The first pattern that a setting's name has gives its value.
SMALL = {
    "vocab_size": WORDS,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "_token_(id|index)$": 1,
    "shared_layers|n_groups?$|topk_group|dense_replace": 1,
    "layers?$|experts_per|top_?k": 2,
    "(head|kv|rotary)_(dim|size)$|^d_(kv|head)|kv_channels|state": 4,
    "heads?$|experts$": 4,
    "intermediate|ffn|d_ff$|dff|inner|hidden_dim": 24,
    "hidden_size|d_model|embd|^dim$|emb\\w*_(dim|size)$|lora_rank": 16,
    "position|seq_len|n_ctx": 32,
}


class Unfit(Exception):
    """The libraries themselves cannot run this case, so nothing could judge it."""


def registered():
    from transformers.models.auto import modeling_auto

    return [
        (task, kind) for task, (_, table) in TASKS.items() for kind in getattr(modeling_auto, table)
    ]


def _shrunk(config):
    depth, fields = getattr(config, "num_hidden_layers", None), {}
    for name, value in vars(config).items():
        size = next((size for pattern, size in SMALL.items() if re.search(pattern, name)), None)
        if isinstance(value, transformers().PretrainedConfig):
            fields[name] = _shrunk(value)
        elif type(value) is int and size is not None and (value or "token" in name):
            fields[name] = size
        elif isinstance(value, list) and len(value) == depth:
            fields[name] = value[:2]
    return type(config)(**fields)


def small_model(task, kind):
    maker, defaults = getattr(transformers(), TASKS[task][0]), transformers().CONFIG_MAPPING[kind]
    try:
        if "timm" in str(getattr(defaults, "sub_configs", "")).lower():
            raise Unfit("its default config is downloaded")
        config = _shrunk(defaults())
        with torch.device("meta"):
            if maker.from_config(copy.deepcopy(config)).num_parameters() > 1e6:
                raise Unfit("it stays large")
        torch.manual_seed(0)
        model = maker.from_config(config).float().eval()
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        logits_of(model, task)
    except Exception as error:
        raise Unfit(error) from None
    return model


def logits_of(model, task):
    torch.manual_seed(0)
    more = {"decoder_input_ids": IDS} if task == "SEQ_2_SEQ_LM" else {}
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **more).logits


def _is_of_experts(name, parameter):
    return parameter.ndim == 3 and "experts" in name


def adapter_kinds(model):
    """LoraConfig's arguments by a name, for each way of touching the model's parts."""
    paths = {module: path for path, module in model.named_modules()}
    table, head = paths[model.get_input_embeddings()], paths.get(model.get_output_embeddings())
    layers = [
        path for module, path in paths.items() if type(module).__name__ in ("Linear", "Conv1D")
    ]
    norms = [path for module, path in paths.items() if isinstance(module, nn.LayerNorm)]
    one = {"target_modules": layers[:1]}
    kinds = {
        "all": {"target_modules": "all-linear"},
        "dora": {**one, "use_dora": True},
        "biases": {**one, "bias": "all", "modules_to_save": norms[-1:]},
        "tokens": {**one, "trainable_token_indices": {table: [5, 8]}},
        "table": {"target_modules": [table, layers[0]]},
        "whole table": {**one, "modules_to_save": [table]},
    }
    if stacks := [name for name, one in model.named_parameters() if _is_of_experts(name, one)]:
        kinds["experts"] = {**one, "target_parameters": stacks}
        kinds["last experts"] = {**one, "target_parameters": stacks[-1:]}
    if head:
        kinds |= {
            f"{name}, tied": {**kinds[name], "ensure_weight_tying": True} for name in [*kinds][-2:]
        }
        kinds["head"] = {"target_modules": [head, layers[0]]}
        kinds["whole head"] = {**one, "modules_to_save": [head]}
        kinds["whole both"] = {**one, "modules_to_save": [table, head]}
    return kinds
