"""The shape of a language model, built in or from a Hugging Face `config.json`."""

import os
from dataclasses import dataclass, replace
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
# Where a multimodal config has its language model, and where some models keep the fields above.
_TEXT_CONFIGS, _SUBSECTIONS = (
    ("text_config", "llm_config", "language_config", "thinker_config"),
    ("attn_config", "ffn_config"),
)
# Their feed-forward layers have two matrices, not three, and are four times as wide as the model by default.
_UNGATED = ("bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "opt", "phi", "starcoder2")
_TIED = ("bloom", "falcon", "gemma", "gpt2", "gpt_bigcode", "mpt", "opt", "starcoder2")
# transformers leaves its defaults out of a nested config. These are those of the models that are usually nested.
_FIELDS_WITH_DEFAULTS = (_WIDTH[0], _LAYERS[0], _HEADS[0], _KV_HEADS[0], _INNER_WIDTH[0], "vocab_size", "head_dim")
_DEFAULTS = {
    "llama": (4096, 32, 32, None, 11008, 32000, None),
    "mistral": (4096, 32, 32, 8, 14336, 32000, None),
    "gemma3_text": (2304, 26, 8, 4, 9216, 262208, 256),
}
_MOST_LAYERS, _MOST = 4096, 1 << 24


@dataclass(frozen=True)
class LanguageModel:
    """A decoder. `layers` has their tensors at a byte for each element, if the config gives their sizes."""

    name: str
    width: int
    heads: int
    kv_heads: int
    vocabulary: int
    layers: tuple[tuple[Tensor, ...], ...]
    is_tied: bool = False
    dtype: str | None = None
    why_no_tensors: str | None = None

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
    return _model(
        Field(dict(zip(_FIELDS_WITH_DEFAULTS, _DEFAULTS["llama"], strict=True)), "", ArgumentError), "llama-7b", None
    )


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
    if nest := next((config[each] for each in _TEXT_CONFIGS if config[each].value is not None), None):
        return _innermost(nest)
    values = dict(config.value)
    for part in (config[each].value for each in _SUBSECTIONS):
        values = (part if isinstance(part, dict) else {}) | values
    if config.path and (defaults := _DEFAULTS.get(str(values.get("model_type")))):
        values = dict(zip(_FIELDS_WITH_DEFAULTS, defaults, strict=True)) | values
    return Field(values, config.path, ArgumentError)


def _optional(config: Field, *names: str, least: int = 1, most: int = _MOST) -> int | None:
    return next((config[each].integer(least, most) for each in names if config[each].value is not None), None)


def _needed(config: Field, *names: str, most: int = _MOST) -> int:
    if found := _optional(config, *names, most=most):
        return found
    raise ArgumentError(f"It has no {config[names[0]].path}. Add that field, with the value of the model's class.")


def _model(config: Field, name: str, dtype: str | None) -> LanguageModel:
    width, count = _needed(config, *_WIDTH), _needed(config, *_LAYERS, most=_MOST_LAYERS)
    heads, vocabulary = _needed(config, *_HEADS), _needed(config, "vocab_size", "padded_vocab_size")
    is_multi_query = config["multi_query"].value is True and not config["new_decoder_architecture"].value
    if heads % (kv_heads := 1 if is_multi_query else _optional(config, *_KV_HEADS) or heads):
        raise ArgumentError(f"{config[_KV_HEADS[0]].path} is {kv_heads}, which does not divide the {heads} heads.")
    tie, kind = config["tie_word_embeddings"].value, str(config["model_type"].value)
    is_tied = kind.startswith(_TIED) if tie is None else bool(tie)
    model = LanguageModel(name, width, heads, kv_heads, vocabulary, ((),) * count, is_tied, dtype)
    try:
        return replace(model, layers=_layers(config, model))
    except ArgumentError as error:
        # Inference does not need them.
        return replace(model, why_no_tensors=str(error))


def _layers(config: Field, model: LanguageModel) -> tuple[tuple[Tensor, ...], ...]:
    def optional(*names: str) -> int:
        return _optional(config, *names, least=0) or 0

    width, is_gated = model.width, config["model_type"].value not in _UNGATED
    head_width = optional("head_dim") or width // model.heads
    attention = [width * head_width * each for each in (model.heads, model.kv_heads, model.kv_heads, model.heads)]

    def inner_width() -> int:
        return _needed(config, *_INNER_WIDTH) if is_gated else optional(*_INNER_WIDTH) or 4 * width

    def layer(inner: int, used: int) -> tuple[Tensor, ...]:
        feed_forward = [Tensor(width * inner, width * used)] * (2 + is_gated)
        return (*(Tensor(each, each) for each in attention), *feed_forward, *[Tensor(width, width)] * 2)

    count, sparse, with_experts = len(model.layers), range(0), tuple[Tensor, ...]()
    if (experts := optional(*_EXPERTS)) > 1 and config["is_moe"].value is not False:
        each = optional("moe_intermediate_size", "expert_ffn_hidden_size") or inner_width()
        shared = optional("shared_expert_intermediate_size") or each * optional("n_shared_experts")
        with_experts = layer(experts * each + shared, (optional(*_EXPERTS_PER_TOKEN) or 1) * each + shared)
        step = optional("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period") or 1
        sparse = range(optional("first_k_dense_replace") + step - 1, count, step)
    dense = layer(inner_width(), inner_width()) if len(sparse) < count else ()
    return tuple(with_experts if at in sparse else dense for at in range(count))
