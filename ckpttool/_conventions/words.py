"""The words in layers' names: their synonyms, their opposites and their usual order."""

# Rewrites of a segment in snake case, in this order, before it is cut into words.
PHRASES = (
    (r"(layer|batch|group|rms|instance)_?norm(_?[123]d)?|^ln(?![a-z])", "norm"),
    (r"(?<=conv)[123]d", ""),
    (r"^fc_norm$", "pooler_norm"),  # timm's, which follows the pooling
    (r"feed_?forward", "mlp"),
    (r"(post|pre)_(attention|attn|mlp|ffn?)(?=_norm)", r"\1\2"),  # what it is beside, not in
    (r"^w_?o$", "out"),
    (
        r"^(?:to|fc|w|lin|linear|proj)?_?(?:(q)(?:uery|ueries)?|(k)(?:ey)?|(v)(?:alue)?)s?"
        r"(?:proj|lin|linear|w|fc|net|layer|conv)?$",
        r"\1\2\3",
    ),
    (r"query_key_value|^c_attn$|^in_proj$|^w_?pack$|^wqkv$", "qkv"),
    (r"gate_up|up_gate|^w1[23]$", "gateup"),
    (r"^c_fc$|^wi_1$|h_to_4h", "up"),
    (r"^wi_0$", "gate"),
    (r"4h_to_h", "down"),
    (r"^proj_attn$", "out"),
    (r"^norm_f$", "final_norm"),
    (r"_before$", "_1"),
    (r"_after$", "_2"),
)

_SAME = {
    "q": "query queries",
    "k": "key keys",
    "v": "value values",
    "out": "o output outputs",
    "in": "input inputs inp",
    "attention": "attn att attentions mha",
    "mlp": "ffn ff",
    "norm": "bn ln gn normalization norms bns",
    "conv": "convolution convs",
    "fc": "linear lin dense linears fcs",
    "proj": "projection",
    "layer": "layers block blocks h resblocks blk",
    "stage": "stages",
    "embed": "emb embedding embeddings embedder",
    "position": "pos positional positions wpe",
    "token": "tok tokens word words wte",
    "encoder": "enc encoders",
    "decoder": "dec decoders",
    "head": "heads classifier logits",
    "downsample": "shortcut skip",
    "mid": "middle bottleneck",
    "mean": "mu loc",
    "var": "logvar sigma std variance",
    "vision": "visual image img",
    "text": "txt",
    "actor": "policy pi",
    "critic": "vf",
    "aux": "auxiliary",
    "reverse": "backward bwd bw",
    "forward": "fwd fw",
}
SYNONYMS = {word: first for first, others in _SAME.items() for word in others.split()}


def _sets(*texts: str) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(text.split()) for text in texts)


# Words for kinds of layer and for containers, which tell no layer's role.
GENERIC = frozenset(
    {"fc", "conv", "norm", "proj", "layer", "stage", "net", "model", "module", "features", "body",
     "to", "weight", "l", "w"}
)  # fmt: skip
# A layer with one word of a set is not the same layer as one with only another.
OPPOSITES = _sets(
    "q k v", "gate up down", "downs mid ups", "encoder decoder", "attention mlp", "ih hh",
    "mean var", "vision text", "actor critic", "teacher student", "online target", "left right",
    "generator discriminator", "position token", "forward reverse", "self cross", "src tgt",
    "scale shift",
)  # fmt: skip
ANY_ORDER = frozenset({"q", "k", "v", "gate", "mean", "var", "actor", "critic"})  # of declaring
# A layer with one of these is only ever the same as another with it.
EXCLUSIVE = frozenset({"pooler", "aux", "ema"})
# What a lone tensor holds. `log_std` fits `std`, and is another number.
QUANTITIES = r"log|inv|raw|std|var|temperature"

# A U-Net numbers these by depth as often as by turn, and then they count down.
MAY_COUNT_DOWN = frozenset({"ups", "decoder", "deconv", "upconv", "upsample"})

# Layers with one of these lie side by side, so their order is anybody's choice.
BRANCHES = frozenset({"head", "branch", "branches", "tower", "towers", "expert", "experts"})
LEVELS = frozenset({"lateral", "laterals", "latlayer", "smooth", "fpn", "pyramid"})

FIRST, LAST = _sets("stem in first embed patch pre", "head out last final tail")
# In a model that has several words of a run, they come in this order.
RUNS = (
    ("encoder", "mid", "decoder"),
    ("downs", "mid", "ups"),
    ("backbone", "neck"),
    ("attention", "mlp"),
    ("up", "down"),
    ("q", "k", "v"),
    ("pre", "post"),
    ("first", "second", "third", "fourth", "fifth"),
    ("one", "two", "three", "four", "five"),
)
