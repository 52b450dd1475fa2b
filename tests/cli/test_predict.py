"""`topocomm predict` for a user's own model and rate."""

import json

import pytest

import topocomm
from tests.support.commands import command, matrix_text, succeeded
from topocomm.errors import ArgumentError
from topocomm.prediction import language_models


def config(kind, width, layers, heads, kv_heads, inner, vocabulary, **more):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    shape = dict(zip(names, (width, layers, heads, kv_heads, inner), strict=True))
    return {"model_type": kind, **shape, "vocab_size": vocabulary, **more}


LLAMA_70B = config("llama", 8192, 80, 64, 8, 28672, 128256, torch_dtype="bfloat16")
QWEN_7B = config("qwen2", 3584, 28, 28, 4, 18944, 152064)
SHARED = {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
QWEN_EXPERTS = {"num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8, "head_dim": 128}
GEMMA = config("gemma3_text", 5376, 62, 32, 16, 21504, None, head_dim=128)
# Each with the billions of parameters that its makers state, less those of any vision tower.
MODELS = {
    "grouped heads": (LLAMA_70B, 70.6),
    "experts": (config("mixtral", 4096, 32, 32, 8, 14336, 32000, num_local_experts=8), 46.7),
    "narrow experts": (config("qwen3_moe", 2048, 48, 32, 4, 6144, 151936, **QWEN_EXPERTS), 30.5),
    "shared experts": (config("deepseek", 2048, 28, 16, 16, 10944, 102400, **SHARED), 16.4),
    "old names": ({"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25, "vocab_size": 50257}, 1.56),
    "nested": ({"hidden_size": 1, "vision_config": {"hidden_size": 1280}, "text_config": QWEN_7B}, 7.61),
    "nested twice": ({"thinker_config": {"text_config": QWEN_7B}}, 7.61),
    "nested with defaults": ({"text_config": {"model_type": "llama", "vocab_size": 32064}}, 6.74),
    "nested and tied": ({"text_config": {key: value for key, value in GEMMA.items() if value}}, 27.0),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        text = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "config.json").write_bytes(text.encode() if isinstance(text, str) else text)
        return str(tmp_path)

    return save


@pytest.mark.parametrize(("content", "billions"), MODELS.values(), ids=MODELS)
def test_a_config_gives_the_models_parameters(content, billions, saved):
    tensors = language_models.read(saved(content)).tensors(1)
    assert sum(each.nbytes for each in tensors) / 1e9 == pytest.approx(billions, rel=0.005)


def test_a_config_may_be_saved_in_any_way(saved, tmp_path):
    text, clean = json.dumps(LLAMA_70B, indent=2), language_models.read(saved(LLAMA_70B))
    for variant in (text.replace("\n", "\r\n").encode("utf-16"), f"\ufeffLlamaConfig {text}", f"```json\n{text}\n```"):
        assert language_models.read(saved(variant) + "/config.json") == clean
    (cached := tmp_path / "models--a--b/snapshots/1f").mkdir(parents=True)
    (cached / "config.json").write_text(text)
    assert language_models.read(str(cached.parents[1])) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            ({key: value for key, value in LLAMA_70B.items() if key != name}, f"It has no {name}")
            for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
        ),
        ({"hidden_size": 8, "text_config": {"model_type": "new"}}, "It has no text_config.hidden_size"),
        (LLAMA_70B | {"num_hidden_layers": "80"}, 'num_hidden_layers is "80"'),
        (LLAMA_70B | {"num_hidden_layers": 10**9}, "from 1 to 4096"),
        (LLAMA_70B | {"num_key_value_heads": 7}, "does not divide the 64 heads"),
        (LLAMA_70B | {"is_encoder_decoder": True}, "only decoders"),
        (json.dumps(LLAMA_70B)[:-20], "cut off"),
        ("[]", "must be an object"),
    ],
)
def test_a_config_that_cannot_be_read_names_the_cause(content, message, saved):
    with pytest.raises(ArgumentError, match=message):
        language_models.read(saved(content))


def predicted(*flags, machine="pcie-no-p2p"):
    return json.loads(succeeded(command("predict", machine, "--algorithm", "nccl", "--json", *flags)))


def test_todays_rate_is_nccls_and_the_rest_follows_from_it(saved):
    def nccl_ms(collective, nbytes):
        plan = topocomm.plan(topocomm.Topology.load("pcie-no-p2p"), "nccl", nbytes=nbytes, collective=collective)
        return plan.to_dict()["predicted_us"] / 1e3

    found = predicted("--model", saved(LLAMA_70B), "--tokens-per-second", 200, "--tokens", 8)
    job, waiting = found["expected"][-1], 161 * nccl_ms("all_reduce", 8 * 16384) + nccl_ms("all_gather", 8 * 256512)
    assert job["nccl"]["tokens_per_second"] == pytest.approx(200)
    assert (job["nccl"]["communication_ms"], found["step_ms"]) == pytest.approx((waiting, 4 * (40 - waiting)), rel=1e-3)
    least, most = found["verdict"]["over_nccl"]
    assert 1 <= least < most == pytest.approx(job["tokens_per_second"] / 200, abs=0.001)
    assert [(each["tensor_parallel"], each["pipeline_stages"]) for each in found["splits"]] == [(4, 1), (2, 2), (1, 4)]
    as_pipeline = predicted("--model", saved(LLAMA_70B), "--tokens-per-second", 10, "--pipeline-stages", 4)
    assert as_pipeline["splits"][-1]["nccl"]["tokens_per_second"] == pytest.approx(10)
    assert as_pipeline["splits"][0]["tokens_per_second"] > 30


def test_training_starts_from_a_rate_too(saved):
    found = predicted("--model", saved(QWEN_7B), "--workload", "fsdp", "--tokens-per-second", 4000, "--tokens", 4096)
    assert found["expected"][-1]["nccl"]["step_ms"] == pytest.approx(4096)


@pytest.mark.parametrize(
    ("content", "counts", "splits"),
    [
        (LLAMA_70B, [1, 2, 4, 8, 16, 32, 64], [(1, 3)]),
        (config("llama", 576, 30, 9, 3, 1536, 49152), [1, 3, 9], [(3, 1), (1, 3)]),
        (config("qwen2", 1536, 28, 12, 2, 8960, 151936), [1, 2, 4, 6, 12], [(1, 3)]),
        (MODELS["old names"][0], [1, 5, 25], [(1, 3)]),
    ],
)
def test_three_cards_get_an_answer(content, counts, splits, saved):
    for timing in (("--tokens-per-second", 20), ("--step-ms", 50)):
        found = predicted(*(flags := ("--model", saved(content), "--gpus", "0-2", *timing)))
        assert found["tensor_parallel_counts"] == counts
        assert [(each["tensor_parallel"], each["pipeline_stages"]) for each in found["splits"]] == splits
        assert "The fastest is" in succeeded(command("predict", "pcie-no-p2p", *flags))


def test_only_prefill_gains_from_a_full_pipeline(saved):
    flags = ("predict", "pcie-no-p2p", "--model", saved(LLAMA_70B), "--algorithm", "nccl", "--workload")
    assert "it is 4 GPUs as a pipeline" in succeeded(command(*flags, "prefill", "--tokens-per-second", 1000))
    decoding = succeeded(command(*flags, "decode", "--tokens-per-second", 25))
    assert ("Full pipeline" in decoding, "The fastest is 4 GPUs with tensor" in decoding) == (False, True)


def test_a_job_that_may_bypass_nccl_is_promised_nothing(saved):
    flags = ("--model", saved(LLAMA_70B), "--tokens-per-second", 90)
    least, most = predicted(*flags, machine="hgx-h100")["verdict"]["over_nccl"]
    assert least == 1 < 1.1 < most
    assert "their own kernels" in succeeded(command("predict", "bridged-pairs", "--gpus", "0,1", *flags))
    assert "their own kernels" not in succeeded(command("predict", "bridged-pairs", *flags))


def test_only_training_needs_the_sizes_of_the_layers(saved):
    flags = ("predict", "desktop-pair", "--model", saved(QWEN_7B | {"intermediate_size": [1, 2]}), "--step-ms", 20)
    succeeded(command(*flags))
    assert "intermediate_size is [1, 2]" in command(*flags, "--workload", "fsdp").stderr


def test_a_card_without_nvlink_takes_no_bridge():
    flags = ("predict", "desktop-pair", "--gradients", "1M", "--step-ms", 1, "--bridge", "0-1", "--gpu-model")
    assert [command(*flags, each).returncode for each in ("rtx3060", "rtx3090ti")] == [2, 0]


def test_one_card_and_its_rate_show_what_a_second_would_bring(saved):
    found = predicted("--model", saved(QWEN_7B), "--gpus", 0, "--add-gpus", 1, "--tokens-per-second", 50)
    assert found["step_ms"] == pytest.approx(20)
    assert 85 < found["expected"][-1]["tokens_per_second"] < 100


def test_the_verdict_names_settings_that_are_the_whole_gain_and_the_main_assumption(saved, tmp_path):
    prefill = ("--model", saved(LLAMA_70B), "--workload", "prefill", "--tokens-per-second", 2000)
    assert "NCCL's settings are the whole gain" in succeeded(command("predict", "bridged-pairs", *prefill[:-1], 6000))
    (pasted := tmp_path / "pasted.txt").write_text(matrix_text([[0] * 4] * 4).replace("SYS", "PHB"))
    cards = (*prefill[:-2], "--step-ms", 1500, "--gpu-model", "rtx3090")
    found, narrow = (predicted(*cards, *more, machine=pasted) for more in ((), ("--pcie-width", "8,8,4,4")))
    assert found["main_assumption"]["subject"] == "pcie_width"
    assert narrow["verdict"]["over_nccl"][1] < 1.05 < found["verdict"]["over_nccl"][1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "either --tokens-per-second"),
        (("--step-ms", 1, "--tokens-per-second", 1), "either --tokens-per-second"),
        (("--tokens-per-second", "nan"), "must be a number"),
        (("--tokens-per-second", 5000), "its communication alone takes"),
        (("--tokens-per-second", 20, "--pipeline-stages", 3), "only 1, 2 or 4"),
        (("--tokens-per-second", 20, "--workload", "ddp"), "needs --tokens"),
        (("--step-ms", 1, "--model", "meta-llama/Llama-3.1-70B"), "Pass its config.json"),
    ],
)
def test_flags_that_cannot_be_right_are_refused(flags, message, saved):
    process = command("predict", "pcie-no-p2p", "--model", saved(LLAMA_70B), *flags)
    assert (process.returncode, message in process.stderr) == (2, True)
