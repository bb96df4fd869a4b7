"""Adapters that real peft makes, with random values in place of training."""

import copy
import warnings

import pytest
import torch

TOKENS = torch.tensor([[1, 5, 30, 7, 2, 36]])


def transformers():
    library = pytest.importorskip("transformers")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


def llama(head="LlamaForCausalLM", **options):
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers().LlamaConfig(**sizes | heads | {"tie_word_embeddings": False} | options)
    torch.manual_seed(0)
    return getattr(transformers(), head)(config).eval()


def gpt2(**options):
    sizes = {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}
    torch.manual_seed(0)
    return transformers().GPT2LMHeadModel(transformers().GPT2Config(**sizes, **options)).eval()


def adapted(model, seed=1, **settings):
    """A PeftModel around a copy of `model`, in which everything trainable has moved."""
    peft = pytest.importorskip("peft")
    settings = {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj"]} | settings
    if not hasattr(peft.LoraConfig, "peft_version") and _needs_a_new_peft(settings):
        pytest.skip("needs a later peft")
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def _needs_a_new_peft(settings):
    """Before 0.18 it lacks these, or does not save what they train."""
    return (
        "ensure_weight_tying" in settings
        or settings.get("init_lora_weights") in ("mica", "nora")
        or settings.get("bias") == "lora_only"
        or isinstance(settings.get("trainable_token_indices"), dict)
    )


def saved(model, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_pretrained(path, **options)
    return path


def opened(path, kind="AutoModelForCausalLM"):
    """By `from_pretrained`, which must find every key and no other."""
    model, said = getattr(transformers(), kind).from_pretrained(
        path, output_loading_info=True, dtype="auto"
    )
    assert not any(said.values()), said
    return model.eval()


def assert_same_logits(ours, theirs, tolerance=1e-4):
    with torch.no_grad():
        got, wanted = (model(TOKENS).logits for model in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)
