"""Models whose layers can be named, declared and laid out in many ways, but run in one."""

import torch
from torch import nn
from torch.nn import functional


def filled(model, seed=0):
    """Every tensor gets values of its own, so that a misplaced one shows in the outputs."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(noise / 2 if parameter.ndim > 1 else 0.7 + noise / 4)
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.copy_(torch.rand(buffer.shape, generator=generator) + 0.5)
    return model.eval()


def attach(root, path, layer):
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in root._modules:
            root.add_module(parent, nn.Module())
        root = root._modules[parent]
    root.add_module(name, layer)


class Chain(nn.Module):
    """Runs the layers in the order given, and declares them in the order of `declared`."""

    def __init__(self, layers, declared=None):
        super().__init__()
        self.paths = list(layers)
        for path in declared or layers:
            attach(self, path, layers[path])

    def forward(self, x):
        for path in self.paths:
            x = self.get_submodule(path)(x).sin()
        return x


def linears(*paths, declared=None, widths=None, layer=nn.Linear):
    widths = widths or [6] * (len(paths) + 1)
    return Chain({p: layer(*widths[at : at + 2]) for at, p in enumerate(paths)}, declared)


class Conv1D(nn.Module):
    """A linear layer that keeps its weight as (in, out), as GPT-2's does."""

    def __init__(self, n_in, n_out, bias=True):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(n_in, n_out))
        self.bias = nn.Parameter(torch.zeros(n_out)) if bias else None

    def forward(self, x):
        return x @ self.weight + (0 if self.bias is None else self.bias)


ROLES = "norm1 q k v qkv out norm2 gate up gate_up down"
STYLES = {
    style: (outer.split(), dict(zip(ROLES.split(), inner.split(), strict=True)))
    for style, outer, inner in [
        (
            "llama",
            "model.embed_tokens model.layers model.norm lm_head",
            "input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.qkv_proj "
            "self_attn.o_proj post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.gate_up_proj "
            "mlp.down_proj",
        ),
        (
            "gpt",
            "wte h ln_f lm_head",
            "ln_1 attn.q attn.k attn.v attn.c_attn attn.c_proj ln_2 mlp.gate mlp.c_fc mlp.w12 "
            "mlp.c_proj",
        ),
        (
            "bert",
            "embeddings.word_embeddings encoder.layer layernorm classifier",
            "layernorm_before attention.self.query attention.self.key attention.self.value "
            "attention.self.Wqkv attention.output.dense layernorm_after intermediate.gate "
            "intermediate.up intermediate.gate_up output.dense",
        ),
        (
            "diffusers",
            "token_emb blocks final_norm to_logits",
            "norm1 attn.to_q attn.to_k attn.to_v attn.to_qkv attn.to_out.0 norm2 ff.w1 ff.w3 "
            "ff.w13 ff.w2",
        ),
    ]
}


class Transformer(nn.Module):
    """Takes tokens under 11. Its heads are 4 wide, and `shared` of them are for keys and values."""

    def __init__(
        self, style="llama", *, depth=2, width=8, shared=2, qkv=False, gate_up=False, bias=True,
        layer=nn.Linear, tied=False, shuffle=lambda roles: None, names=(),
    ):  # fmt: skip
        super().__init__()
        self.outer, inner = STYLES[style]
        self.names, self.depth = {**inner, **dict(names)}, depth
        self.sizes = [width, 4 * shared, 4 * shared]
        outputs = dict(zip("qkv", self.sizes, strict=True)) if not qkv else {"qkv": sum(self.sizes)}
        mlp = {"gate_up": 40} if gate_up else {"gate": 20, "up": 20}
        self.roles = ["norm1", *outputs, "out", "norm2", *mlp, "down"]
        outputs |= {"out": width, "down": width, **mlp}
        shuffle(self.roles)
        embed, blocks, norm, head = self.outer
        attach(self, embed, nn.Embedding(11, width))
        for block in range(depth):
            for role in self.roles:
                n_in = 20 if role == "down" else width
                own = layer(n_in, outputs[role], bias) if role in outputs else nn.LayerNorm(width)
                attach(self, f"{blocks}.{block}.{self.names[role]}", own)
        attach(self, norm, nn.LayerNorm(width))
        attach(self, head, nn.Linear(width, 11, bias=False))
        if tied:
            self.get_submodule(head).weight = self.get_submodule(embed).weight

    def forward(self, tokens):
        embed, blocks, norm, head = map(self.get_submodule, self.outer)
        x = embed(tokens)
        for block in blocks.children():
            f = {role: block.get_submodule(self.names[role]) for role in self.roles}
            h = f["norm1"](x)
            parts = f["qkv"](h).split(self.sizes, -1) if "qkv" in f else [f[r](h) for r in "qkv"]
            q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
            k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
            x = x + f["out"](
                functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            )
            h = f["norm2"](x)
            gate, up = (
                f["gate_up"](h).chunk(2, -1) if "gate_up" in f else (f["gate"](h), f["up"](h))
            )
            x = x + f["down"](functional.silu(gate) * up) / 4
        return head(norm(x))


class Patches(nn.Module):
    """A vision transformer in small, for images of 2 * `grid` pixels."""

    def __init__(self, grid=6, channels=3, classes=5, width=8, tokens=1):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, tokens, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, tokens + grid * grid, width))
        self.patch_embed = nn.Conv2d(channels, width, 2, 2)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, classes)

    def forward(self, x):
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), self.patch_embed(x).flatten(2).mT], 1)
        return self.head(self.mix(x + self.pos_embed).sin().mean(1))


TOKENS = torch.arange(10).view(2, 5)
ROWS = torch.linspace(-2, 2, 24).view(4, 6).cos()


def same_outputs(a, b, x):
    with torch.no_grad():
        ours, theirs = a.eval()(x), b.eval()(x)
    assert theirs.isfinite().all() and theirs.std() > 0
    return bool((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max())
