import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config import Config, load_config, with_overrides
from megatrain.config.loading import presets, to_yaml
from megatrain.errors import UserError
from megatrain.spec.model import count_parameters


def from_text(tmp_path, text, *overrides):
    path = tmp_path / "my run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config([str(path), *overrides])


@pytest.mark.parametrize(
    ("section", "key", "text", "value"),
    [
        ("optimizer", "lr", "1e-4", 0.0001),
        ("optimizer", "lr", "3E-4", 0.0003),
        ("optimizer", "lr", ".5", 0.5),
        ("train", "steps", "1e4", 10_000),
        ("train", "steps", "1.5e3", 1500),
        ("train", "steps", "10_000", 10_000),
        ("train", "steps", "10,000", 10_000),
        ("train", "steps", "010", 10),
        ("train", "steps", "20.0", 20),
        ("train", "mtp_weight", "{1: 0.3, 1e3: 1e-1}", {1: 0.3, 1000: 0.1}),
        ("train", "mtp_weight", "0.2", {1: 0.2}),
        ("train", "recompute", "none", "none"),
        ("optimizer", "betas", "[0.8, 9e-1]", (0.8, 0.9)),
        ("model", "q_lora_rank", "null", None),
        ("model", "q_lora_rank", "None", None),
        ("model", "tie_word_embeddings", "Yes", True),
        ("precision", "recipe", "BF16", "bf16"),
        ("run", "dir", "2027", "2027"),
        ("run", "dir", "1e-4", "1e-4"),
        ("run", "dir", "no", "no"),
        ("run", "dir", "runs/lr=1", "runs/lr=1"),
    ],
)
def test_values_mean_what_a_person_meant(tmp_path, section, key, text, value):
    for config in (from_text(tmp_path, f"{section}:\n  {key}: {text}\n"), load_config([f"{section}.{key}={text}"])):
        assert getattr(getattr(config, section), key) == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.stpes=3", "unknown key train.stpes. Did you mean train.steps"),
        ("trian.steps=3", "Did you mean train"),
        ("train.lr=3", "Did you mean optimizer.lr"),
        ("steps=3", "Did you mean train.steps"),
        ("model.rope_parameters.factr=2", "Did you mean model.rope_parameters.factor"),
        ("precision.recipe=fp9", "Did you mean fp8"),
        ("optimizer.lr=1e300", "optimizer.lr: 1e.300 is too large"),
        ("train.mtp_weight=1e39", "train.mtp_weight: 1e.39 is too large"),
        ("~nobody-here/a.yaml", "try ~/nobody-here/a.yaml"),
        ("train.steps=2.5", "train.steps=2.5"),
        ("train.steps=10.000", "may be a fraction or 10000"),
        ("train.steps=0", "greater than or equal to 1"),
        ("train.steps=1e99", "train.steps"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.lr=0,001", "optimizer.lr=0,001"),
        ("tiny train.steps", "section.key=value"),
        ("train=3", "train is a section"),
        ("deepsek-v3", "Did you mean deepseek-v3"),
        ("missing.yaml", "no config file or preset is named missing.yaml"),
        ("model.hidden_act=gelu", "try model.hidden_act=silu"),
        ("model.num_key_value_heads=1", "try model.num_key_value_heads=4"),
        ("model.eos_token_id=1", "comes from the tokenizer"),
        ("model.n_group=3", "try model.n_group=2"),
        ("model.num_experts_per_tok=9", "try model.num_experts_per_tok=8"),
        ("model.qk_rope_head_dim=7", "must be even"),
        ("model.rope_parameters.factor=4", "no effect without"),
        ("data.seq_len=8192", "try model.max_position_embeddings=8192"),
        ("data.seq_len=1", "try data.seq_len=2"),
        ("train.mtp_weight={5:0.1}", "train.mtp_weight"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        load_config(arguments.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 3\n  steps: 4\n", "steps is repeated, on lines 2 and 3"),
        ("train:\n  steps: 3\nrun: {}\ntrain:\n  log_every: 4\n", "train is repeated, on lines 1 and 4"),
        ("train:\n\tsteps: 3\n", "line 2"),
        ("train.steps: 3\n", "nested keys"),
        ("- 1\n", "must hold sections"),
        (b"run:\n  dir: caf\xe9\n", "cannot read"),
        ("base: my run.yaml\n", "its own base"),
        ("run: !!python/object/apply:os.getcwd []\n", "cannot read"),
        ("run: &a [*a, *a]\n", "aliases expand it"),
        ("# " + "x" * 2**20, "larger than 1 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        from_text(tmp_path, text)


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}", "{{[*a{0}, *a{0}]: 1}}"])
def test_aliases_that_double_at_each_level_are_refused(tmp_path, level):
    text = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {level.format(i)}\n" for i in range(60))
    with pytest.raises(UserError, match=r"aliases expand it|a key must be plain text"):
        from_text(tmp_path, text)


def test_ordinary_anchors_are_followed(tmp_path):
    first = "  - &first {path: a, weight: &ramp {1: 1, 9: 2}}\n  - &second {<<: *first, path: b}\n"
    rest = "".join(f"  - {{<<: *second, path: c{i}, weight: *ramp}}\n" for i in range(200))
    sources = from_text(tmp_path, f"data:\n  path:\n{first}{rest}").data.sources
    assert [source.path for source in sources] == ["a", "b", *(f"c{i}" for i in range(200))]
    assert all(source.weight == {1: 1, 9: 2} for source in sources)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "run:\n  dir: café  # a comment\nmodel:\ntrain:\n  steps: 7\n"
    assert from_text(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == from_text(tmp_path, text)


def test_overrides_beat_the_file_which_beats_its_base(tmp_path):
    config = from_text(tmp_path, "base: deepseek-v3\ntrain: {steps: 5, mtp_weight: {1: 0.5}}\n", "train.steps=6")
    assert (config.model.hidden_size, config.train.steps, config.train.mtp_weight) == (7168, 6, {1: 0.5})
    assert config.run.dir == "runs/my run"


def test_the_last_of_a_repeated_override_wins():
    ramps = ["train.batch_ramp={start: 2, increment: 2, every: 5}", "train.batch_ramp=null"]
    config = load_config(["train.steps=many", *ramps, "train.steps=4"])
    assert (config.train.steps, config.train.batch_ramp) == (4, None)


def test_other_fields_of_transformers_are_understood(tmp_path):
    text = """
        model: {num_attention_heads: 2, num_key_value_heads: 2, hidden_act: silu, attention_bias: false,
          attention_dropout: 0.0, num_mtp_layers: 3, rope_theta: 5e4, rope_scaling: {type: yarn, factor: 4}}
    """
    model = from_text(tmp_path, text).model
    rope = model.rope_parameters
    assert (model.num_nextn_predict_layers, rope.rope_theta, rope.rope_type, rope.factor) == (3, 50_000, "yarn", 4)


def test_the_default_shape_is_the_tiny_presets():
    assert load_config(["model.initializer_range=0.02"]).model == Config().model


@pytest.mark.parametrize("preset", presets())
def test_a_resolved_config_reads_back(tmp_path, preset):
    config = load_config([preset])
    assert from_text(tmp_path, to_yaml(config)) == config == with_overrides(config)


@given(st.text(min_size=1), st.floats(0, 1e6))
def test_any_text_and_number_survive_the_resolved_file(tmp_path_factory, folder, lr):
    config = Config.model_validate({"run": {"dir": folder}, "optimizer": {"lr": lr}})
    assert from_text(tmp_path_factory.getbasetemp(), to_yaml(config)) == config


@pytest.mark.parametrize(
    ("preset", "total", "active"),
    [
        ("deepseek-v3", 671_026_404_352, 37_552_282_624),
        ("deepseek-v2-lite", 15_706_484_224, 2_661_150_208),
        ("moonlight-16b", 15_960_108_544, 2_914_774_528),
    ],
)
def test_presets_have_the_released_models_sizes(preset, total, active):
    model = load_config([preset]).model
    assert (count_parameters(model), count_parameters(model, active=True)) == (total, active)
