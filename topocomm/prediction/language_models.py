"""The shape of a language model, built in or from a Hugging Face `config.json`."""

import os
from dataclasses import dataclass
from pathlib import Path

from topocomm.documents import Field, read_text
from topocomm.errors import ArgumentError
from topocomm.prediction.training import Tensor

# Each field as most models name it, and then as others do.
_WIDTH, _LAYERS = (
    ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
)
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "multi_query_group_num", "kv_n_heads")
_INNER_WIDTH = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", "hidden_dim")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_top_k", "experts_per_token")
_NESTS, _PARTS = ("text_config", "llm_config", "language_config", "thinker_config"), ("attn_config", "ffn_config")
# Their feed-forward layers have two matrices, not three, and are four times as wide as the model by default.
_UNGATED = ("bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "opt", "phi", "starcoder2")
_TIED = ("bloom", "falcon", "gemma", "gpt2", "gpt_bigcode", "mpt", "opt", "starcoder2")
# transformers leaves its defaults out of a nested config. These are those of the models that are usually nested.
_DEFAULTED = (_WIDTH[0], _LAYERS[0], _HEADS[0], _KV_HEADS[0], _INNER_WIDTH[0], "vocab_size", "head_dim")
_DEFAULTS = {
    "llama": (4096, 32, 32, None, 11008, 32000, None),
    "mistral": (4096, 32, 32, 8, 14336, 32000, None),
    "gemma3_text": (2304, 26, 8, 4, 9216, 262208, 256),
}
_MOST_LAYERS, _MOST = 4096, 1 << 24


@dataclass(frozen=True)
class LanguageModel:
    """A decoder. `layers` has their tensors at a byte for each element, unless the config has a `missing_field`."""

    name: str
    width: int
    heads: int
    kv_heads: int
    vocabulary: int
    layers: tuple[tuple[Tensor, ...], ...]
    is_tied: bool = False
    experts: int = 0
    dtype: str | None = None
    missing_field: str | None = None

    def allows(self, gpus: int) -> bool:
        """Whether so many GPUs can split its layers. They share the heads of keys and values out, or each copy one."""
        return self.heads % gpus == 0 and (self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0)

    @property
    def layer_parameters(self) -> int:
        """Of the average layer."""
        return sum(each.nbytes for layer in self.layers for each in layer) // len(self.layers)

    @property
    def outer_parameters(self) -> int:
        """Of the embedding, the last norm and the output layer."""
        return (2 - self.is_tied) * self.vocabulary * self.width + self.width

    def tensors(self, itemsize: int) -> list[Tensor]:
        table = self.vocabulary * self.width
        inner = (each for layer in self.layers for each in layer)
        every = [Tensor(table, 0), *inner, Tensor(self.width, self.width), Tensor(table * (not self.is_tied), table)]
        return [Tensor(each.nbytes * itemsize, each.work) for each in every]


def llama_7b() -> LanguageModel:
    return _model(Field(dict(zip(_DEFAULTED, _DEFAULTS["llama"], strict=True)), "", ArgumentError), "llama-7b", None)


def read(given: str) -> LanguageModel:
    """From a `config.json`, a folder that has one, or a model's folder in Hugging Face's cache."""
    path = Path(os.path.expanduser(given))
    if path.is_dir():
        found = [*path.glob("config.json"), *sorted(path.glob("snapshots/*/config.json"), key=os.path.getmtime)[::-1]]
        if not found:
            raise ArgumentError(f"The folder {given!r} has no config.json.")
        path = found[0]
    text = read_text(path, ArgumentError)
    try:
        root = Field.parse(text, ArgumentError)
        config = _innermost(root)
        dtypes = [each[key].value for each in (config, root) for key in ("dtype", "torch_dtype")]
        name = root["model_type"].optional(Field.text) or path.name
        return _model(config, name[:60], next((each for each in dtypes if isinstance(each, str)), None))
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


def _innermost(config: Field) -> Field:
    """The language model within a multimodal one."""
    if config["is_encoder_decoder"].value is True:
        raise ArgumentError("is_encoder_decoder is true, but predict knows only decoders.")
    if nest := next((config[each] for each in _NESTS if config[each].value is not None), None):
        return _innermost(nest)
    values = dict(config.value)
    for part in (config[each].value for each in _PARTS):
        values |= part if isinstance(part, dict) else {}
    if config.path and (defaults := _DEFAULTS.get(str(values.get("model_type")))):
        values = dict(zip(_DEFAULTED, defaults, strict=True)) | values
    return Field(values, config.path, ArgumentError)


def _model(config: Field, name: str, dtype: str | None) -> LanguageModel:
    def optional(*names: str, least: int = 1, most: int = _MOST) -> int | None:
        return next((config[each].integer(least, most) for each in names if config[each].value is not None), None)

    def needed(*names: str, most: int = _MOST) -> int:
        if found := optional(*names, most=most):
            return found
        raise ArgumentError(f"It has no {config[names[0]].path}. Add that field, with the value of the model's class.")

    width, count, heads = needed(*_WIDTH), needed(*_LAYERS, most=_MOST_LAYERS), needed(*_HEADS)
    is_multi_query = config["multi_query"].value is True and not config["new_decoder_architecture"].value
    if heads % (kv_heads := 1 if is_multi_query else optional(*_KV_HEADS) or heads):
        raise ArgumentError(f"{config[_KV_HEADS[0]].path} is {kv_heads}, which does not divide the {heads} heads.")
    kind, head_width = str(config["model_type"].value), optional("head_dim") or width // heads
    vocabulary, matrices = needed("vocab_size", "padded_vocab_size"), 2 if kind in _UNGATED else 3
    inner = optional(*_INNER_WIDTH) or 4 * width * (kind in _UNGATED)
    attention = [width * head_width * each for each in (heads, kv_heads, kv_heads, heads)]

    def layer(inner_width: int, used_share: float = 1) -> tuple[Tensor, ...]:
        feed_forward = [Tensor(width * inner_width, width * inner_width * used_share)] * matrices
        return (*(Tensor(each, each) for each in attention), *feed_forward, *[Tensor(width, width)] * 2)

    layers = [layer(inner)] * count
    if (experts := optional(*_EXPERTS, least=0) or 0) > 1:
        each = optional("moe_intermediate_size") or inner
        shared = optional("shared_expert_intermediate_size", least=0) or each * (
            optional("n_shared_experts", least=0) or 0
        )
        every, used = experts * each + shared, (optional(*_EXPERTS_PER_TOKEN) or 1) * each + shared
        step = optional("decoder_sparse_step", "interleave_moe_layer_step") or 1
        for at in range((optional("first_k_dense_replace", least=0) or 0) + step - 1, count, step):
            layers[at] = layer(every, used / (every or 1))
    is_tied = kind.startswith(_TIED) if (tie := config["tie_word_embeddings"]).value is None else tie.flag()
    missing = None if all(each.nbytes for one in set(layers) for each in one) else config[_INNER_WIDTH[0]].path
    return LanguageModel(name, width, heads, kv_heads, vocabulary, tuple(layers), is_tied, experts, dtype, missing)
