"""What `adapter_config.json` says that no tensor does, and the variants that cannot be merged."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, unsupported
from ckpttool._base.hints import phrase
from ckpttool._base.keys import ancestors, folded, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed, shell_word
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import KeyIndex, regex_outline
from ckpttool._weights.rules import KeyRules

# The other ways to start, such as PiSSA, subtract from the base what they put into the adapter.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# Fields that make the model something else than W + s * B @ A.
_VARIANTS = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA)",
    "arrow_config": "a routed LoRA (Arrow)",
    "use_qalora": "a QA-LoRA",
    "use_bdlora": "a block-diagonal LoRA",
    "kasa_config": "a KaSA adapter",
    "monteclora_config": "a MonteCLoRA adapter",
    "layer_replication": "a LoRA on repeated layers (layer_replication)",
    "megatron_config": "a LoRA on Megatron's parallel layers",
}
# Fields that are followed here, that the keys show, or that matter only to training.
_KNOWN = frozenset(
    {"alpha_pattern", "astra_config", "auto_mapping", "base_model_name_or_path", "bias",
     "corda_config", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out",
     "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform",
     "loftq_config", "lora_alpha", "lora_bias", "lora_dropout", "lora_ga_config", "megatron_core",
     "merge_weights", "modules_to_save", "modules_to_tie", "peft_type", "peft_version",
     "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config", "target_modules",
     "target_modules_to_tie", "target_parameters", "task_type", "trainable_token_indices",
     "use_dora", "use_rslora", "velora_config"}
)  # fmt: skip
# The heads that peft trains for a classifier, and those of BART, XLNet and XLM, which it overlooks.
_CLASSIFIERS = ("classifier", "score", "classification_head", "logits_proj", "sequence_summary")
TASK_HEADS = {"SEQ_CLS": _CLASSIFIERS, "TOKEN_CLS": _CLASSIFIERS, "QUESTION_ANS": ("qa_outputs",)}
# What else `modules_to_save` often names.
_NO_HEAD = r"(?i)embed|norm|pooler|lm_head|pre_classifier|(^|\.)(wte|wpe|ln)"
_ANY_PATH = r"(.*\.)?"
_NAME_LENGTH = 300  # the end of a module's path that a pattern is tried on


class Stated(NamedTuple):
    """What the user says of an adapter. It overrules the config."""

    alpha: float | None = None
    rslora: bool | None = None
    transposed: Sequence[str] | None = None  # globs of the squares whose update is transposed
    scale: float | None = None  # the strength: a factor on the update

    @classmethod
    def of_rules(cls, rules: KeyRules, number: int | None = None) -> "Stated":
        """What holds for the adapter of this number, or else for every LoRA."""

        def own(values: Sequence[float]) -> float | None:
            if len(values) == 1:
                return values[0]
            return values[number] if values and number is not None else None

        return cls(own(rules.lora_alphas), scale=own(rules.lora_scales))

    def fields(self) -> dict[str, Any]:
        """Return those that are given, as the fields of a recipe's step."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    @classmethod
    def read(cls, fields: Fields) -> "Stated":
        return cls(
            fields.number("alpha") if fields.has("alpha") else None,
            fields.truth("rslora") if fields.has("rslora") else None,
            fields.any_texts("transposed") if fields.has("transposed") else None,
            fields.number("scale") if fields.has("scale") else None,
        )


class Settings:
    """An adapter's config, checked. `name` is what messages call the adapter."""

    def __init__(
        self,
        config: Mapping[str, Any] | None,
        stated: Stated,
        name: str,
        layers: Collection[str] = (),
    ) -> None:
        self.config, self.stated, self.name = config or {}, stated, name
        self._attention_outputs = {
            m for m in layers if leaf(m) == "out_proj" and parent(m) in layers
        }
        _refuse_variants(self.config, name)
        alpha = self.config.get("lora_alpha") if stated.alpha is None else stated.alpha
        if alpha is None:
            raise alpha_unknown(name)
        self.is_rslora = bool(
            self.config.get("use_rslora") if stated.rslora is None else stated.rslora
        )
        try:
            self._alpha = _number(alpha)
            patterns = (self.config.get("alpha_pattern") or {}).items()
            self._patterns = [(_compiled(text, name), _number(own)) for text, own in patterns]
            self._copied = tuple(map(str.strip, self.config.get("modules_to_save") or ()))
            self._parameters = frozenset(map(str.strip, self.config.get("target_parameters") or ()))
            ranks = (self.config.get("rank_pattern") or {}) if self._parameters else {}
            self._ranks = [(_compiled(text, name), _number(own)) for text, own in ranks.items()]
        except (TypeError, ValueError, AttributeError, OverflowError, re.error):
            evidence = "lora_alpha, a pattern, modules_to_save or target_parameters makes no sense"
            raise damaged(f"the {ADAPTER_CONFIG} of {name}", evidence) from None
        self._alphas = _alphas(self._patterns, set(map(self._name_of, layers)))

    def _name_of(self, module: str) -> str:
        """Return the name by which a layer's alpha is looked up.

        The output layer of a MultiheadAttention gets that module's alpha.
        """
        return (parent(module) if module in self._attention_outputs else module)[-_NAME_LENGTH:]

    def stated_scale(self, module: str, rank: int) -> float:
        """Return the scale of one of the `layers`, as peft computes it from the config."""
        return self._over_rank(self._alphas.get(self._name_of(module), self._alpha), rank)

    def _over_rank(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self.is_rslora else rank)

    def scale(self, module: str, rank: int) -> float:
        """Return the scale with which that layer was really trained, times the user's strength."""
        times = 2 if module in self._attention_outputs and self._counts_twice() else 1
        return times * self._strength * self.stated_scale(module, rank)

    @property
    def _strength(self) -> float:
        return 1 if self.stated.scale is None else self.stated.scale

    @property
    def has_parameters(self) -> bool:
        return bool(self._parameters)

    def is_parameter(self, key: str) -> bool:
        """Whether `target_parameters` names this key, or its last segments."""
        segments = key.split(".")
        return any(".".join(segments[start:]) in self._parameters for start in range(len(segments)))

    def parameter_rank(self, key: str) -> Any:
        """Return the rank that the config gives to a bare parameter, if it gives one."""
        return _first_match(self._ranks, key, self.config.get("r"))

    def stated_parameter_scale(self, key: str, rank: int) -> float:
        """Return a bare parameter's scale. Patterns name the parameter, not its module."""
        return self._over_rank(_first_match(self._patterns, key, self._alpha), rank)

    def parameter_scale(self, key: str, rank: int) -> float:
        return self._strength * self.stated_parameter_scale(key, rank)

    def _counts_twice(self) -> bool:
        """Before 0.22, peft added the update of a MultiheadAttention's output twice."""
        return bool(self.config) and self.may_be_before(22)

    def release(self) -> tuple[int, ...]:
        """Return the version of the peft that trained it. Only 0.18 and later record theirs."""
        version = re.findall(r"[0-9]{1,4}", str(self.config.get("peft_version") or 0))
        return tuple(map(int, version[:3]))

    def is_between_releases(self) -> bool:
        """Whether that peft was not a release, and so may lack a change of its version's."""
        return not re.fullmatch(r"[0-9.]*", str(self.config.get("peft_version") or ""))

    def may_be_before(self, release: int) -> bool:
        """Whether a peft before 0.RELEASE may have trained it."""
        return self.release() < (0, release)

    def formula(self) -> str:
        others = ", or its pattern's," * bool(self._patterns)
        times = "" if self.stated.scale is None else f", times {self.stated.scale:g}"
        root = "the root of " * self.is_rslora
        return f"alpha {self._alpha:g}{others} over {root}the rank{times}"

    def is_copy(self, module: str) -> bool:
        """Whether training had a copy of this module, as `modules_to_save` asks."""
        return module.endswith(self._copied)

    def token_rows(self, module: str) -> list[int] | None:
        rows = self.config.get("trainable_token_indices")
        if isinstance(rows, dict):  # by layer; one that is tied to it has no entry of its own
            own = [value for name, value in rows.items() if module.endswith(name)]
            rows = next(iter(own or list(rows.values())[: len(rows) == 1]), None)
        return rows if isinstance(rows, list) and all(type(row) is int for row in rows) else None

    def notes(self) -> list[Note]:
        return self._setting_notes() + self._attention_notes()

    def head_notes(self, merged: Collection[str]) -> list[Note]:
        """Warn if the merged classifier lacks its head, and so would get a random one."""
        usual = TASK_HEADS.get(str(self.config.get("task_type")), ())
        if not usual and {*self._copied}.isdisjoint(n for own in TASK_HEADS.values() for n in own):
            return []
        named = [name for name in self._copied if not re.search(_NO_HEAD, name)]
        paths = {path for key in merged for path in ancestors(key)}
        heads = (*named, *usual)
        if any(p.endswith(heads) and leaf(p) != "pre_classifier" for p in paths):
            return []
        message = (
            f"{self.name} was trained with a head, {listed(named or usual[:2])}, which neither it "
            "nor the base model has"
        )
        hint = "give the base that has the trained head, or save the adapter again with its head"
        return [Note("head-missing", message, hint)]

    def _attention_notes(self) -> list[Note]:
        layers = listed(folded(sorted(self._attention_outputs)), 2)
        if layers and self._counts_twice():
            message = f"the update of {layers} counts twice, as peft before 0.22 trained it"
            return [Note("adapter-setting", message, level="info")]
        if not layers or self.config:
            return []
        message = f"the update of {layers} counts once, but peft before 0.22 trained it as twice"
        hint = f"if such a peft made it, put its {ADAPTER_CONFIG} beside it"
        return [Note("adapter-setting", message, hint)]

    def _setting_notes(self) -> list[Note]:
        if not self.config and self.stated.rslora is None:
            message = f"{self.name} has no {ADAPTER_CONFIG}, so every layer gets this one alpha"
            hint = "that is wrong if it was trained with an alpha_pattern; then bring its config"
            return [Note("adapter-setting", message, hint, level="info")]
        unknown = [name for name, value in self.config.items() if value and name not in _KNOWN]
        if not unknown:
            return []
        message = f"the config of {self.name} sets {listed(unknown)}, which may change the merge"
        hint = "merge it with the peft that trained it, by merge_and_unload()"
        return [Note("adapter-setting", message, hint)]


def base_of(config: Mapping[str, Any] | None) -> str:
    """Return words for a hint on the base model that the config names. It is never opened."""
    base = (config or {}).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        return ""
    return f"; its config says that it was trained on {shell_word(clipped(base, 200))}"


def alpha_unknown(name: str, beside: Mapping[str, Any] | None = None) -> CheckpointError:
    hint = phrase("give the lora_alpha of its training with {lora_alpha}")
    if isinstance(alpha := (beside or {}).get("lora_alpha"), (int, float)):
        hint = phrase("{}; the {} beside it has {}", hint, ADAPTER_CONFIG, clipped(str(alpha), 20))
    else:
        hint = phrase("{}; for rsLoRA, multiply it by the square root of the rank", hint)
    message = f"{name} has LoRA layers, but their scale is in no tensor"
    return CheckpointError(message, code="alpha-unknown", hint=hint)


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError
    return float(value)


def _compiled(pattern: str, name: str) -> re.Pattern[str]:
    """Compile a pattern as peft does. It comes from a file, so a slow one is refused."""
    loops, choices = (len(re.findall(signs, pattern)) for signs in (r"[*+{]", r"[(?]"))
    if len(pattern) > 400 or loops > 3 or choices > 8 or re.search(r"\)[*+{]", pattern):
        raise limits.exceeded(name, f"its pattern {clipped(pattern, 60)} is too intricate")
    return re.compile(f"{_ANY_PATH}({pattern})")


def _first_match(patterns: Sequence[tuple[re.Pattern[str], float]], key: str, usual: Any) -> Any:
    return next((own for rule, own in patterns if rule.fullmatch(key[-_NAME_LENGTH:])), usual)


def _alphas(
    patterns: Sequence[tuple[re.Pattern[str], float]], names: Collection[str]
) -> dict[str, float]:
    """Map each name to the alpha of the first pattern that matches it.

    The names are indexed, since a config may have a pattern for every layer.
    """
    index = KeyIndex(names if patterns else ())
    found = {}
    for rule, alpha in patterns:
        own = rule.pattern.removeprefix(_ANY_PATH)[1:-1]
        for name in filter(rule.fullmatch, index.near(regex_outline(f"^{own}$"))):
            found[name] = alpha
            index.remove(name)
    return found


def _refuse_variants(config: Mapping[str, Any], name: str) -> None:
    hint = "merge it with peft, by merge_and_unload(), where peft can"
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise unsupported(name, f"an adapter of type {clipped(str(kind), 40)}, and no LoRA", hint)
    for field, what in _VARIANTS.items():
        if config.get(field):
            raise unsupported(name, f"{what}, which cannot be merged here", hint)
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        what = f"a LoRA that began as {clipped(str(start), 40)}, which also changes the base model"
        hint = (
            "merge it with peft; or have peft save it as a plain LoRA, with "
            "save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
        raise unsupported(name, what, hint)
